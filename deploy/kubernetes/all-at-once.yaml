# Replaces all workers at once, so nothing is served until a new one has loaded. A pod that is Pending for want of
# a GPU counts as unavailable, so with any lower limit the old pods may never be stopped, and never free their GPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 100%}
