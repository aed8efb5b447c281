"""When each token is spoken, read from the cross-attention of Whisper's alignment heads.

speech.wav, the default input, was synthesised with eSpeak NG.
"""

import argparse
import wave
from pathlib import Path
from typing import Any

import torch
from transformers import WhisperProcessor

from hf_capture import CaptureModel

RATE, SECONDS_PER_FRAME, MAX_SECONDS = 16000, 0.02, 30


def read_speech(path: str) -> torch.Tensor:
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must be 16 kHz, mono and 16-bit: ffmpeg -i IN -ar 16000 -ac 1 OUT.wav")
        if file.getnframes() > MAX_SECONDS * RATE:
            raise SystemExit(f"{path} is longer than the {MAX_SECONDS} s that Whisper reads at once. Cut it.")
        return torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?", default=str(Path(__file__).with_name("speech.wav")))
    parser.add_argument("--model", default="openai/whisper-tiny")
    args = parser.parse_args()
    processor: Any = WhisperProcessor.from_pretrained(args.model)
    model = CaptureModel.from_pretrained(args.model)
    speech = read_speech(args.wav)
    inputs = processor(speech.numpy(), sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)

    row = model.generate(**inputs, language="en", output_attentions=True).trace.row(0)
    heads = [row.cross_attentions[layer][head] for layer, head in model.generation_config.alignment_heads]
    frames = int(len(speech) / RATE / SECONDS_PER_FRAME)
    peaks = torch.stack(heads).mean(0)[:, :frames].argmax(-1)
    # The model listens to a word while it reads the token before it.
    for token, text, peak in zip(row.token_ids[1:], row.tokens(processor.tokenizer)[1:], peaks, strict=False):
        if token < processor.tokenizer.eos_token_id:
            print(f"{peak * SECONDS_PER_FRAME:5.2f} s  {text!r}")


if __name__ == "__main__":
    main()
