"""A wav2vec2 model that is small and untrained, saved as the hub has one."""

import json


def make_ctc_model(folder, classes, *, layers=1, sample_rate=16_000):
    import transformers

    config = transformers.Wav2Vec2Config(
        vocab_size=len(classes),
        pad_token_id=classes.index("<pad>"),
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=sample_rate).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({c: i for i, c in enumerate(classes)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    return folder
