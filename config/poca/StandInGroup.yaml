behaviors:
  Crew:
    trainer_type: poca
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 2.0e-3
    network_settings:
      hidden_units: 64
    max_steps: 30000
    summary_freq: 3000
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - group
