# Episodes start near the goal, then ever further from it.
behaviors:
  Corridor:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 512
      learning_rate: 2.0e-3
      beta: 0.01
      num_epoch: 3
    network_settings:
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.97
        strength: 1.0
    max_steps: 40000
    summary_freq: 4000
env_settings:
  env_path: gym:rltrain_mocks:Corridor-v0
  num_envs: 16
environment_parameters:
  start:
    curriculum:
    - name: From75
      value:
        sampler_type: uniform
        sampler_parameters:
          min_value: 0.75
          max_value: 1.0
      completion_criteria:
        measure: reward
        behavior: Corridor
        min_lesson_length: 100
        threshold: 0.9
    - name: From50
      value:
        sampler_type: uniform
        sampler_parameters:
          min_value: 0.5
          max_value: 1.0
      completion_criteria:
        measure: reward
        behavior: Corridor
        min_lesson_length: 100
        threshold: 0.9
    - name: From25
      value:
        sampler_type: uniform
        sampler_parameters:
          min_value: 0.25
          max_value: 1.0
      completion_criteria:
        measure: reward
        behavior: Corridor
        min_lesson_length: 100
        threshold: 0.9
    - name: From0
      value:
        sampler_type: uniform
        sampler_parameters:
          min_value: 0.0
          max_value: 1.0
      completion_criteria:
        measure: reward
        behavior: Corridor
        min_lesson_length: 100
        threshold: 0.9
    - name: Whole
      value: 0.0
