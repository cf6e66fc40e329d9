# Copy into the models folder. Only parameters.model is required.
name: chat
parameters:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct # or a file in the models folder
  temperature: 0.3 # for requests that give none
context_size: 8192
system_prompt: You are brief and exact.

# A small model with the same vocabulary guesses ahead on the head. That pays on slow links.
draft_model: HuggingFaceTB/SmolLM2-135M-Instruct
