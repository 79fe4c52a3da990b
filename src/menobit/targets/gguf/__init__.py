"""The llama.cpp targets, which write GGUF files. `selection` chooses one for a model."""

# The converter's subprocess imports from this package before it may import `gguf`.
lazy from menobit.targets.gguf.target import GgufTarget
lazy from menobit.targets.gguf.template import TemplateTarget
lazy from menobit.targets.gguf.writer import GgufWriter

__all__ = ["GgufTarget", "GgufWriter", "TemplateTarget"]
