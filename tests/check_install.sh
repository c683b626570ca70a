#!/usr/bin/env bash
# Install the last commit, without extras, into a new environment outside the checkout, and train the demo there.
#
#   tests/check_install.sh wheel|git FOLDER [REQUIREMENT ...]
#
# Requirements, such as torch==2.14.1, pin versions. FOLDER must be new, and is kept.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd) route=$1
mkdir "$2" && cd "$2" && shift 2
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
"python$(cat "$root/.python-version")" -m venv env
package="git+file://$root"
if [ "$route" = wheel ]; then
    env/bin/pip wheel --quiet --no-deps "$package"
    package=$(echo ./*.whl)
fi
env/bin/pip install --quiet --no-compile "$package" "$@"
env/bin/nuvit simulate lattices --out lattices
env/bin/nuvit train lattices --out demo
env/bin/nuvit evaluate demo lattices --json | env/bin/python -c "import json; assert json.loads(input())['accuracy'] > 0.7"
env/bin/nuvit predict nuvit-cifar10 lattices/test/square >/dev/null
env/bin/nuvit publish demo --to-dir published
test -s demo/report.html -a -s published/README.md
echo "The $route install trains the demo."
