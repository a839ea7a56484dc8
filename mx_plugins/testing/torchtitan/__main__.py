"""`torchrun -m mx_plugins.testing.torchtitan ...` is `torchrun -m torchtitan.train ...`, and also runs on a CPU."""

from torchtitan.train import main

if __name__ == "__main__":
    main()
