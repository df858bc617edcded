"""Encodes batches of audio with Kyutai's Mimi codec, for `feeder prepare`."""


class Mimi:
    """Returns 12.5 frames for each second of 24 kHz audio. Each codebook has 2,048 codes."""

    def __init__(self, device, model, codebooks):
        import torch  # imported here, so that the daemon does not load these libraries
        import transformers

        self.torch, self.device, self.codebooks = torch, device, codebooks
        self.model = transformers.MimiModel.from_pretrained(model).eval().to(device)

    def __call__(self, batch):
        audio = self.torch.as_tensor(batch["audio"], device=self.device)  # [B, samples]
        with self.torch.inference_mode():
            codes = self.model.encode(audio[:, None], num_quantizers=self.codebooks).audio_codes
        # Padding would change a clip's last, incomplete frame, so that frame is dropped.
        return codes.short(), batch["audio_lengths"] // 1920  # [B, codebooks, frames], and [B]
