# For /v1/audio/speech. A worker needs the `piper` extra.
name: tts-1
backend: piper
parameters:
  model: huggingface://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
