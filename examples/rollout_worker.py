"""Generate with each version that a trainer publishes, until its run ends.

torchrun --nproc_per_node=1 examples/rollout_worker.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mx_plugins import Subscriber


def get_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a model id or folder, for its config and tokenizer")
    parser.add_argument("--model-name", default="policy")
    parser.add_argument("--server-url", help="host:port; by default the trainer's own, on this host")
    parser.add_argument("--prompt", default="The capital of France is")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model)).eval()
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
    with Subscriber(args.model_name, args.server_url) as subscriber:
        for weights in subscriber.follow(into=model, until_end=True):
            tokens = model.generate(prompt, max_new_tokens=8, do_sample=False)
            print(f"step {weights.step}: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    main(get_args())
