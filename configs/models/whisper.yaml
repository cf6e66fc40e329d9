# For /v1/audio/transcriptions. A worker needs the `whisper` extra.
name: whisper-1
backend: whisper
parameters:
  model: openai/whisper-small
