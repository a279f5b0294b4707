behaviors:
  Cue:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 512
      learning_rate: 3.0e-3
    network_settings:
      hidden_units: 64
      memory:
        sequence_length: 8
        memory_size: 32
    max_steps: 15000
    summary_freq: 1500
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - cue
  - --delay
  - '3'
