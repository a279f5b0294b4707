default_settings:
  trainer_type: ppo
  hyperparameters:
    batch_size: 128
    buffer_size: 512
    learning_rate: 3.0e-3
  network_settings:
    hidden_units: 64
  reward_signals:
    extrinsic:
      gamma: 0.8
      strength: 1.0
  max_steps: 20000
  summary_freq: 2000
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - irregular
