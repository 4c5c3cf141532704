"""The ensemble ranker, whose model name is `blend`, and its feature extractors."""
