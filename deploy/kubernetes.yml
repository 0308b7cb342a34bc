# The sidecar beside your agent, as a native sidecar (Kubernetes 1.29+): it starts before the agent
# and stops after it. A StatefulSet, so that the journal outlives the pod. With a Deployment and an
# emptyDir it outlives only the container, and runs still pending when the pod goes are lost.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: agent
spec:
  serviceName: agent
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      # By the second label, the alerts know this target for a sidecar even if it never answers.
      labels: {app: agent, runtrace: sidecar}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "4329"
    spec:
      # Every container joins this group, which shares the spool whatever their users are.
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        - name: runtrace
          image: runtrace-sidecar:0.1.0 # Built from deploy/Dockerfile.
          restartPolicy: Always
          # A pod gets traffic only while its native sidecars run, and a startup probe holds the
          # agent back. So there is no probe, and a sidecar that exits restarts inside its container.
          command:
            - sh
            - -c
            - |
              headers=/etc/runtrace/headers
              if [ -e $headers ]; then set -- "$@" --headers-file=$headers; fi
              trap 'kill $!; wait; exit' TERM
              while true; do
                runtrace "$@" & wait $!
                echo "runtrace exited with $?, and starts again in 5 s" >&2
                sleep 5 & wait $!
              done
            - sh
          # Both doors stay on the pod's loopback, so they need no token.
          args: [serve, --require-backend, --metrics=0.0.0.0:4329, --data-dir=/data/journal]
          env:
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-gateway:4318"}
            - {name: RUNTRACE_SPOOL_DIR, value: /var/spool/runtrace}
          ports:
            - {name: metrics, containerPort: 4329}
          # From docs/performance.md. The limit leaves room for a request of the largest size.
          resources:
            requests: {cpu: 20m, memory: 100Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: journal, mountPath: /data}
            - {name: runtrace-spool, mountPath: /var/spool/runtrace}
            # The whole folder: with subPath, a changed Secret would never show.
            - {name: runtrace-backend, mountPath: /etc/runtrace, readOnly: true}
      containers:
        - name: agent
          image: your-agent
          env:
            - {name: OTEL_SERVICE_NAME, value: agent}
            - {name: RUNTRACE_SPOOL_DIR, value: /var/spool/runtrace}
          volumeMounts:
            - {name: runtrace-spool, mountPath: /var/spool/runtrace}
      volumes:
        - {name: runtrace-spool, emptyDir: {}}
        # Its key `headers` holds the backend's headers, if it needs any.
        - name: runtrace-backend
          secret: {secretName: runtrace-backend, optional: true, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: journal}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi} # --max-disk is 1GiB.
