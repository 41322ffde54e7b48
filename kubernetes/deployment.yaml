# shmtensord as a sidecar, for Kubernetes 1.29 or later. docs/operations.md explains it.
# Put in your own image, which must have shmtensor installed, and the worker's command.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 1
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      # One user for all containers, since names and the runtime folder belong to a user.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
      volumes:
        - name: memory
          emptyDir: {medium: Memory, sizeLimit: 5Gi}  # the quota, and room for the records
        - name: disk
          emptyDir: {}  # for strategy="disk"; it ends with the pod, unlike a persistent volume
      initContainers:
        - name: shmtensord
          image: registry.example/inference:1  # the workers' image, so that both speak one protocol
          restartPolicy: Always  # makes it a sidecar: it starts before the workers and stops after
          command: [shmtensord]
          env:
            # Everyone can write to an emptyDir, so the daemon makes a private folder in it.
            - {name: SHMTENSOR_ADDRESS, value: /run/shmtensor/daemon}
            # Entries that are files on the volume outlive a restart of this container.
            - {name: SHMTENSOR_STRATEGY, value: file_system}
            - {name: SHMTENSOR_SHM_DIR, value: /run/shmtensor}
            - {name: SHMTENSOR_DATA_DIR, value: /var/lib/shmtensor/data}
            - {name: SHMTENSOR_MAX_BYTES, value: 4GiB}
          volumeMounts:
            - {name: memory, mountPath: /run/shmtensor}
            - {name: disk, mountPath: /var/lib/shmtensor}
          resources:
            # The quota and 1Gi more. The pod's limit is the sum of its containers' limits, so this
            # also leaves the pod room for the entries of a worker that has been restarted.
            limits: {memory: 5Gi}
          startupProbe:  # passes once the daemon answers, and has loaded what it preloads
            exec:
              command: [shmtensor-ctl, wait, --timeout, "5"]
            timeoutSeconds: 15
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:  # patient, since restarting this container is a full stop
            exec:
              command: [shmtensor-ctl, --timeout, "5", stats]
            timeoutSeconds: 15
            periodSeconds: 30
            failureThreshold: 4
      containers:
        - name: worker
          image: registry.example/inference:1
          command: [python, serve.py]
          env:
            - {name: SHMTENSOR_ADDRESS, value: /run/shmtensor/daemon}
          volumeMounts:
            - {name: memory, mountPath: /run/shmtensor}
          resources:
            limits: {memory: 6Gi}  # its own needs, and all that it publishes
