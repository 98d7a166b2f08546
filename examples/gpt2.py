"""Continues a prompt with GPT-2, or any other language model. Needs the `models` extra."""

import argparse

import fluxlet as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The best thing about small libraries is")
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a Hugging Face id or a folder"
)
parser.add_argument("--tokens", type=int, default=60)
parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
parser.add_argument("--top-k", type=int, default=50)
parser.add_argument("--top-p", type=float)
parser.add_argument("--seed", type=int)
options = parser.parse_args()

model = fl.models.load(options.model)
if options.seed is not None:
    fl.seed(options.seed)

prompt = model.tokenizer.encode(options.prompt).ids or [model.generation_config["bos_token_id"]]
sampling = {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.top_p}
[reply] = fl.generate(model, [prompt], options.tokens, **sampling)
print(model.tokenizer.decode(prompt + reply))
