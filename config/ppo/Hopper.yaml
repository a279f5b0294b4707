# Needs gymnasium[mujoco].
behaviors:
  Hopper:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 4096
      learning_rate: 1.0e-3
      beta: 1.0e-3
      lambd: 0.95
      num_epoch: 8
      max_grad_norm: 0.5
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 0.02
    max_steps: 1000000
    summary_freq: 100000
    time_horizon: 256
env_settings:
  env_path: gym:Hopper-v5
  num_envs: 16
