# Trains the expert whose demos bc/Reach.yaml and ppo/Reach_gail.yaml imitate.
behaviors:
  Reach:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      learning_rate: 3.0e-3
      beta: 1.0e-3
      num_epoch: 5
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.95
        strength: 0.1
    max_steps: 80000
    summary_freq: 8000
env_settings:
  env_path: gym:rltrain_mocks:Reach-v0
  num_envs: 16
