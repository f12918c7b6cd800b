# The first stage of recipe=zoom: SmolVLM learns how to call the zoom tool. See zoom/README.md.
defaults:
  - override /model: smolvlm_256m
  - override /algorithm: sft
  - override /rollout: native

data:
  prepare:
    path: pkg://recipe.zoom.rows
  train_files: ${cache_dir:}/zoom-v1/sft.parquet
  train_batch_size: 4
  shuffle: false # In file order a batch zooms in on each locker of one picture, so the model favours none.
  max_pixels: 65536 # One tile of 256 x 256: 16 image tokens.

actor_rollout_ref:
  model:
    freeze: [vision]
    enable_gradient_checkpointing: false
    # SmolVLM's own template has no tools. This one names them, in 250 tokens fewer than `with_tools` takes.
    custom_chat_template: >-
      <|im_start|>
      {%- if tools %}Tools: {{ tools | map(attribute='function.name') | join(', ') + '\n' }}{% endif %}
      {%- for message in messages %}{{ message.role | capitalize }}:
      {%- if message.content is string %}{{ message.content }}
      {%- else %}{% for part in message.content or [] %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
      {%- endif %}
      {%- for call in message.tool_calls or [] -%}
      <tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>
      {%- endfor %}<end_of_utterance>{{ '\n' }}
      {%- endfor %}
      {%- if add_generation_prompt %}Assistant:{% endif %}
  actor:
    optim:
      lr: 1.0e-4
      lr_warmup_steps: 2
      lr_scheduler_type: linear
      betas: [0.7, 0.95]
  rollout:
    multi_turn:
      tools: [zoom]

trainer:
  experiment_name: zoom_sft
  total_training_steps: 24
