# For /v1/images/generations. A worker needs the `diffusers` extra.
name: images
backend: diffusers
parameters:
  model: stable-diffusion-v1-5/stable-diffusion-v1-5 # or a pipeline's folder
step: 25
diffusers:
  cfg_scale: 7
  scheduler_type: EulerAncestralDiscreteScheduler
