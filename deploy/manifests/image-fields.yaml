# Makes `images`, here or in an overlay, change OPERATOR_IMAGE too, from which --image is taken.
images:
  - kind: Deployment
    path: spec/template/spec/containers[]/env[]/value
