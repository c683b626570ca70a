license: apache-2.0
dataset: uoft-cs/cifar100
summary: Sorts small photographs, seen in gray, into the 100 classes of CIFAR-100.
use: A first model to try NUViT with, and a start for fine-tuning on small pictures (`nuvit train --from`).
limits: |
  It sees every picture at 32 × 32 and without colour, and expects one object that fills it.
  Fine-tuning turns off the averaging over a mirror image.
  The scores are from one seed. They cannot be set beside the paper's, whose model and input are far larger.
data: |
  CIFAR-100, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton, converted to gray by Pillow. Of its 50,000 training
  images, 1,000 were held out for validation. The recipe was chosen without the test split. Ten images occur in both of its
  splits.
