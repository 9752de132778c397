# What train.py does around the network.
period: 0.02

# The simulator's order, which the network sees.
joints: [left_hip_yaw, left_hip_roll, left_hip_pitch, left_knee, left_ankle,
         right_hip_yaw, right_hip_roll, right_hip_pitch, right_knee, right_ankle]
# The hardware's order, which the export takes and gives.
motors: [right_hip_yaw, right_hip_roll, right_hip_pitch, right_knee, right_ankle,
         left_hip_yaw, left_hip_roll, left_hip_pitch, left_knee, left_ankle]

default_pose: {.*_yaw: 0, .*_roll: 0, .*_pitch: -0.4, .*_knee: 0.8, .*_ankle: -0.4}
stiffness: 20
damping: 0.6

observation:
  - {term: base_ang_vel, scale: 0.5}
  - {term: projected_gravity, scale: 3}
  - {input: command, size: 3, scale: [3, 3, 1.5]}
  - {term: joint_pos_rel, scale: 3}
  - {term: joint_vel, scale: 0.1}
  - {term: last_action}
  - {term: phase, period: 0.5}
action: {scale: 0.25}
