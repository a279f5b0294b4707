behaviors:
  CartPole:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 2047  # ML-Agents' meaning is "more than", so this updates at 2048
      num_epoch: 10
      beta: 0
      learning_rate_schedule: constant
      max_grad_norm: 0.5
    network_settings:
      hidden_units: 64
    reward_signals:
      extrinsic:
        strength: 0.1  # one norm clips both networks' gradients, and the value's must not drown the policy's
    max_steps: 480000
    summary_freq: 10000
    time_horizon: 32
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 8
