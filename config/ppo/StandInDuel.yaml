behaviors:
  Duelist:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 512
      learning_rate: 3.0e-3
    network_settings:
      hidden_units: 64
    max_steps: 20000
    summary_freq: 2000
    self_play:
      save_steps: 2000
      team_change: 8000
      swap_steps: 1000
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - duel
