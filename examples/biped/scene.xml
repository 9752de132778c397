<!-- A biped of 3.6 kg with ten servos. Its feet are narrow, so it stays up only by stepping. -->
<mujoco model="biped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>

  <default>
    <joint axis="0 1 0" armature="0.005"/>
    <geom contype="1" conaffinity="0" rgba="0.92 0.92 0.9 1"/>
    <!-- The gains are the controller's to set. -->
    <position kp="1" forcerange="-10 10"/>
    <default class="joint">
      <geom type="sphere" size="0.029" mass="0.05" contype="0" rgba="0.2 0.22 0.25 1"/>
    </default>
    <default class="limb">
      <geom type="capsule" fromto="0 0 0 0 0 -0.15" size="0.019"/>
    </default>
    <default class="foot">
      <geom type="capsule" fromto="-0.05 0 -0.022 0.07 0 -0.022" size="0.018" mass="0.1"
            rgba="0.2 0.22 0.25 1"/>
    </default>
  </default>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.8 0.87 0.95" rgb2="1 1 1" width="32" height="32"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.62 0.67 0.73" rgb2="0.54 0.59 0.66"
             width="256" height="256"/>
    <material name="floor" texture="tiles" texrepeat="4 4" texuniform="true"/>
  </asset>

  <worldbody>
    <light directional="true" dir="0.3 0.4 -1" castshadow="false"/>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" material="floor" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.45">
      <freejoint/>
      <geom type="box" size="0.06 0.085 0.07" pos="0 0 0.02" mass="2.1" rgba="0.95 0.5 0.15 1"/>
      <geom type="box" size="0.004 0.06 0.015" pos="0.06 0 0.05" mass="0" contype="0" rgba="0.2 0.22 0.25 1"/>
      <body name="left_thigh" pos="0 0.06 -0.07">
        <joint name="left_hip_yaw" axis="0 0 1" range="-0.6 0.6"/>
        <joint name="left_hip_roll" axis="1 0 0" range="-0.6 0.6"/>
        <joint name="left_hip_pitch" range="-1.6 1"/>
        <geom class="joint"/>
        <geom class="limb" mass="0.35"/>
        <body name="left_shin" pos="0 0 -0.16">
          <joint name="left_knee" range="0 2.2"/>
          <geom class="joint"/>
          <geom class="limb" mass="0.2"/>
          <body name="left_foot" pos="0 0 -0.16">
            <joint name="left_ankle" range="-1.2 0.8"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="right_thigh" pos="0 -0.06 -0.07">
        <joint name="right_hip_yaw" axis="0 0 1" range="-0.6 0.6"/>
        <joint name="right_hip_roll" axis="1 0 0" range="-0.6 0.6"/>
        <joint name="right_hip_pitch" range="-1.6 1"/>
        <geom class="joint"/>
        <geom class="limb" mass="0.35"/>
        <body name="right_shin" pos="0 0 -0.16">
          <joint name="right_knee" range="0 2.2"/>
          <geom class="joint"/>
          <geom class="limb" mass="0.2"/>
          <body name="right_foot" pos="0 0 -0.16">
            <joint name="right_ankle" range="-1.2 0.8"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <!-- The hardware's order: the right leg first. -->
  <actuator>
    <position name="right_hip_yaw" joint="right_hip_yaw"/>
    <position name="right_hip_roll" joint="right_hip_roll"/>
    <position name="right_hip_pitch" joint="right_hip_pitch"/>
    <position name="right_knee" joint="right_knee"/>
    <position name="right_ankle" joint="right_ankle"/>
    <position name="left_hip_yaw" joint="left_hip_yaw"/>
    <position name="left_hip_roll" joint="left_hip_roll"/>
    <position name="left_hip_pitch" joint="left_hip_pitch"/>
    <position name="left_knee" joint="left_knee"/>
    <position name="left_ankle" joint="left_ankle"/>
  </actuator>

  <sensor>
    <framepos objtype="xbody" objname="left_foot"/>
    <framepos objtype="xbody" objname="right_foot"/>
  </sensor>
</mujoco>
