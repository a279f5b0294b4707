# Add --env-args --scene cue --sensor png (or floats, entities, goal) to show the cue another way.
behaviors:
  Cue:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 512
      learning_rate: 3.0e-3
    network_settings:
      hidden_units: 64
    max_steps: 8000
    summary_freq: 800
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - cue
