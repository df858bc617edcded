"""The user's function that config.toml names."""


def loudness(clip, generator):
    return clip["mel"].mean(axis=0) + generator.random()
