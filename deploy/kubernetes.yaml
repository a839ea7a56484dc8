# A control plane, a trainer on two nodes, and two vLLM servers that follow it. Name your own images, then:
#
#   kubectl create secret generic mx-token --from-literal=token="$(head -c 32 /dev/urandom | base64)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Service
    metadata: {name: mx-control}
    spec: {selector: {app: mx, role: control}, ports: [{port: 8001}]}
  - apiVersion: v1
    kind: Service  # Gives each trainer and vLLM pod a name.
    metadata: {name: mx}
    spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {app: mx}}
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy  # Ranks and readers use random ports, which take no token. Label your clients app=mx.
    metadata: {name: mx}
    spec:
      podSelector: {matchLabels: {app: mx}}
      ingress: [{from: [{podSelector: {matchLabels: {app: mx}}}]}]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: mx-control}
    spec:
      replicas: 1  # Its state is in memory, so there must never be two.
      strategy: {type: Recreate}
      selector: {matchLabels: {app: mx, role: control}}
      template:
        metadata: {labels: {app: mx, role: control}}
        spec:
          volumes: &volumes
            - {name: token, secret: {secretName: mx-token}}
            - {name: shm, emptyDir: {medium: Memory}}
          containers:
            - name: serve
              image: your-trainer-image
              command: [mx-plugins, serve, --host, 0.0.0.0, --port, "8001"]
              env: &env
                - &token {name: MX_AUTH_TOKEN_PATH, value: /etc/mx/token}
                - &server {name: MX_SERVER_ADDRESS, value: "mx-control:8001"}
              volumeMounts: &mounts
                - {name: token, mountPath: /etc/mx, readOnly: true}
                - {name: shm, mountPath: /dev/shm}

  - apiVersion: batch/v1
    kind: Job
    metadata: {name: trainer}
    spec:
      completionMode: Indexed
      completions: 2
      parallelism: 2
      template:
        metadata: {labels: {app: mx, role: trainer}}
        spec:
          subdomain: mx
          restartPolicy: OnFailure
          volumes: *volumes
          containers:
            - name: trainer
              image: your-trainer-image
              command: [torchrun, --nnodes=2, --nproc-per-node=8, "--node-rank=$(NODE)", --master-addr=trainer-0.mx]
              args:
                - -m
                - torchtitan.train
                - --module=recipes.torchtitan
                - --config=llama3_8b
                - --override
                - 'mx_plugins.torchtitan.publish={"model_name": "policy"}'
              env:
                - *token
                - *server
                - name: NODE
                  valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
                - {name: GLOO_SOCKET_IFNAME, value: eth0}
                - {name: NCCL_SOCKET_IFNAME, value: eth0}
                # To choose the RDMA ports yourself:  {name: UCX_NET_DEVICES, value: "mlx5_0:1,eth0"}
              volumeMounts: *mounts
              securityContext: &rdma {capabilities: {add: [IPC_LOCK]}}
              resources: {limits: {nvidia.com/gpu: 8, rdma/ib: 1}}  # The latter as your device plugin names it.

  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: vllm}
    spec:
      replicas: 2
      serviceName: mx
      podManagementPolicy: Parallel  # None is ready before the trainer has published.
      selector: {matchLabels: {app: mx, role: vllm}}
      template:
        metadata: {labels: {app: mx, role: vllm}}
        spec:
          volumes: *volumes
          containers:
            - name: vllm
              image: your-vllm-image  # vLLM 0.36, with mx_plugins installed.
              command: [vllm, serve, meta-llama/Llama-3.1-8B, --host, 0.0.0.0, --port, "8000"]
              args: [--served-model-name, policy, --load-format, mx_plugins]
              env: *env
              readinessProbe: {httpGet: {path: /health, port: 8000}}
              volumeMounts: *mounts
              securityContext: *rdma
              resources: {limits: {nvidia.com/gpu: 1, rdma/ib: 1}}
