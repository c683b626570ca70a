"""Discrete states, fitted by expectation-maximisation from the encoder's latents.

A Gaussian prior keeps the latents of unrelated species in one cloud. Moving each particle to the prototypes that
explain it best separates them.
"""

import torch
from sklearn.cluster import KMeans
from tqdm.auto import trange

from nuvit_hf.models.prototypes import prototype_posterior

_ITERATIONS = 20
_FEWEST_MEMBERS = 20


def fit_prototypes(
    latents: torch.Tensor, gram: torch.Tensor, matches: torch.Tensor, count: int
) -> dict[str, torch.Tensor]:
    """Return the buffers of `Prototypes`, for at most `count` prototypes.

    Args:
        latents: `(N, L)` from the encoder.
        gram, matches: `(N, K, K)` and `(N, K)`, from `SliceFit.normal_equations`.
    """
    count, size = max(1, min(count, len(latents) // _FEWEST_MEMBERS)), matches.shape[1]
    shares = torch.eye(count)[torch.from_numpy(KMeans(count, random_state=0).fit_predict(latents.numpy())).long()]
    for _ in trange(_ITERATIONS, desc="Fitting prototypes", delay=2, leave=False):
        sums = (shares.T @ gram.flatten(1)).view(count, size, size) + torch.eye(size)
        coefficients, prior = torch.linalg.solve(sums, shares.T @ matches), shares.mean(0) + 1e-9
        shares = prototype_posterior(gram, matches, coefficients, prior)
    places = shares.T @ latents / (shares.sum(0)[:, None] + 1e-9)
    return {"coefficients": coefficients.contiguous(), "prior": prior, "places": places}
