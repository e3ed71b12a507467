"""Compiles a stock language model for Ethos-U85, and continues a prompt on the host.

It needs the transformers extra, and downloads the model from Hugging Face. The calibration text is
Python's own manual. The program is saved, so a second run starts at once.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import transformers

import tosaic.transformers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    folder = options.output / f"{Path(options.model).name}-{options.context}"
    if not folder.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model).eval()
        texts = (
            tokenizer(text, truncation=True, max_length=options.context) for text in topics.values()
        )
        tosaic.transformers.compile(model, calibration=texts, context=options.context).save(folder)

    program = tosaic.transformers.load(folder)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    print(f"{program.report}\n\n{tokenizer.decode(program.generate(prompt, options.tokens)[0])}")
    print(*(f"Wrote {path}" for path in program.export(options.output / "language.c")), sep="\n")


if __name__ == "__main__":
    main()
