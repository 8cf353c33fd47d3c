"""The parts of the zero-shot `llm` reasoner: prompts, local scoring, a server client and their cache."""
