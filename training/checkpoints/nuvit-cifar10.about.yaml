license: apache-2.0
dataset: uoft-cs/cifar10
summary: Sorts small colour photographs into the ten classes of CIFAR-10.
use: A first model to try NUViT with, and a start for fine-tuning on small pictures (`nuvit train --from`).
limits: |
  It sees every picture at 32 × 32, and expects one object that fills it.
  Fine-tuning turns off the averaging over a mirror image.
  The scores are from one seed. They cannot be set beside the paper's, whose model and input are far larger.
data: |
  CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton. Of its 50,000 training images, 1,000 were held out for
  validation. The recipe was chosen without the test split.
