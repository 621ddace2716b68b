#!/bin/bash
# A real two-node Kubernetes with no Docker. local.py starts `control-plane` as PID 1 of new network,
# mount, PID, IPC and UTS namespaces, and each node is a further set of namespaces within those.
# The bridge has no uplink, and there is no DNS.
#   STATE           an empty folder, but for the archives in images/
#   DEBIAN          where containerd, runc, the CNI plugins and nftables are unpacked
#   BINDER_SECONDS  how often the volume binder goes through every claim
#   IMAGE_VOLUMES   true or false
#   OLD_NODE        the number of a node that keeps the containerd in DEBIAN, or 0
#   IPV6            true for IPv6 alone, false for IPv4 alone
#   LIMITS          true needs cgroup v1. With false, pods get cgroups of v2 that limit only devices
set -euo pipefail

# N stands for a node's number.
if $IPV6; then
  API_IP=fd00:200::1 API_HOST=[fd00:200::1] NODE_IP=fd00:200::1N LINK=64 ANYWHERE=::/0
  PODS=fd00:244::/32 NODE_PODS=fd00:244:N::/64 SERVICES=fd00:96::/112 API_SERVICE=fd00:96::1
  FORWARDING=/proc/sys/net/ipv6/conf/all/forwarding
else
  API_IP=10.200.0.1 API_HOST=10.200.0.1 NODE_IP=10.200.0.1N LINK=24 ANYWHERE=0.0.0.0/0
  PODS=10.244.0.0/16 NODE_PODS=10.244.N.0/24 SERVICES=10.96.0.0/16 API_SERVICE=10.96.0.1
  FORWARDING=/proc/sys/net/ipv4/ip_forward
fi
NODES=(1 2)
CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd unified)
PKI=$STATE/pki
export KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/cache

retry() { # SECONDS COMMAND...
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "timed out: $*" >&2; return 1; }
    sleep 0.3
  done
}

background() { # LOG COMMAND...
  "${@:2}" >"$STATE/log/$1" 2>&1 &
}

certificate() { # NAME SUBJECT [OPENSSL FLAGS...]
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj "$2" \
    -keyout "$PKI/$1.key" -out "$PKI/$1.crt" "${@:3}" 2>/dev/null
}

signed() { # NAME SUBJECT [OPENSSL FLAGS...]
  certificate "$@" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext basicConstraints=CA:FALSE
}

kubeconfig() { # NAME SUBJECT
  signed "$1" "$2"
  cat >"$STATE/$1.conf" <<END
apiVersion: v1
kind: Config
current-context: local
contexts: [{name: local, context: {cluster: local, user: $1}}]
clusters: [{name: local, cluster: {server: "https://$API_HOST:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}}]
END
}

make_credentials() {
  certificate ca /CN=local-ca -addext keyUsage=critical,keyCertSign,digitalSignature
  openssl genrsa -out "$PKI/accounts.key" 2048 2>/dev/null
  signed apiserver /CN=apiserver -addext "subjectAltName=IP:$API_IP,IP:$API_SERVICE"
  kubeconfig admin /O=system:masters/CN=admin
  for part in controller-manager scheduler proxy; do kubeconfig "$part" "/CN=system:kube-$part"; done
  for n in "${NODES[@]}"; do kubeconfig "node$n" "/O=system:nodes/CN=system:node:node$n"; done
}

# The cluster's cgroups go below the caller's, whose limits then still hold.
list_cgroups() {
  local controller key own
  if ! $LIMITS; then
    own=$(sed -n 's/^0:://p' /proc/self/cgroup)
    echo "$(findmnt -nft cgroup2 -o TARGET)${own%/}/${STATE##*/}"
    return
  fi
  for controller in "${CONTROLLERS[@]}"; do
    case $controller in systemd) key=name=systemd ;; unified) key= ;; *) key=$controller ;; esac
    own=$(awk -F: -v key="$key" '$2 == key { print $3 }' /proc/self/cgroup)
    echo "/sys/fs/cgroup/$controller${own%/}/${STATE##*/}"
  done
}

remove_cgroups() {
  local folder
  for folder in $(list_cgroups); do
    [ ! -d "$folder" ] || retry 60 find "$folder" -depth -type d -exec rmdir {} +
  done
}

join_network() { # DEVICE ADDRESS
  # Every setting here is this network namespace's own.
  if $IPV6; then # an address would be unusable for its first seconds
    echo 0 | tee "/proc/sys/net/ipv6/conf/"{all,default,"$1"}/accept_dad >/dev/null
  fi
  ip link set lo up
  ip address add "$2/$LINK" dev "$1"
  ip link set "$1" up
  echo 1 >$FORWARDING
}

start_node() { # N
  background "node$1" unshare --net --mount --pid --ipc --uts --fork --kill-child --mount-proc "$0" enter-node "$1"
  local pid=$!
  retry 10 grep -q . "/proc/$pid/task/$pid/children" # it has forked, so its namespaces exist
  ip link add "node$1" type veth peer name eth0 netns "$pid"
  ip link set "node$1" master bridge0 up
  ip route add "${NODE_PODS/N/$1}" via "${NODE_IP/N/$1}"
}

keep_running() { # NAME COMMAND...
  while true; do
    "${@:2}" &
    echo $! >"$STATE/$1.pid"
    wait $! || sleep 1
  done
}

control_plane() {
  mkdir -p "$PKI" "$STATE/log"
  make_credentials
  mount -n -t tmpfs tmpfs /run
  ip link add bridge0 type bridge
  join_network bridge0 $API_IP

  background etcd etcd --data-dir "$STATE/etcd" --unsafe-no-fsync --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  background apiserver keep_running apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
    --bind-address=$API_IP --advertise-address=$API_IP --service-cluster-ip-range=$SERVICES \
    --tls-cert-file="$PKI/apiserver.crt" --tls-private-key-file="$PKI/apiserver.key" \
    --client-ca-file="$PKI/ca.crt" --authorization-mode=Node,RBAC --allow-privileged \
    --service-account-key-file="$PKI/accounts.key" --service-account-signing-key-file="$PKI/accounts.key" \
    --service-account-issuer=https://kubernetes.default.svc \
    --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement \
    --kubelet-preferred-address-types=InternalIP --feature-gates="ImageVolume=$IMAGE_VOLUMES" \
    --kubelet-client-certificate="$PKI/admin.crt" --kubelet-client-key="$PKI/admin.key"
  for n in "${NODES[@]}"; do start_node "$n"; done
  ip route add $SERVICES via "${NODE_IP/N/1}" # the API server reaches Services through node1's proxy

  retry 180 kubectl get --raw /readyz
  background controller-manager kube-controller-manager --kubeconfig="$STATE/controller-manager.conf" \
    --leader-elect=false --secure-port=0 --use-service-account-credentials --root-ca-file="$PKI/ca.crt" \
    --service-account-private-key-file="$PKI/accounts.key" --flex-volume-plugin-dir="$STATE/flex" \
    --pvclaimbinder-sync-period="${BINDER_SECONDS}s" --kube-api-qps=200 --kube-api-burst=300
  background scheduler kube-scheduler --kubeconfig="$STATE/scheduler.conf" --leader-elect=false --secure-port=0
  for n in "${NODES[@]}"; do retry 900 kubectl wait --for=condition=Ready "node/node$n" --timeout=5s; done
  retry 60 kubectl get serviceaccount default
  rm -r "$STATE/images"
  touch "$STATE/ready"
  exec tini-static -- sleep infinity
}

enter_node() { # N
  local folder file
  for folder in $(list_cgroups); do
    mkdir -p "$folder/node$1"
    if [ -e "$folder/cpuset.cpus" ]; then # a new cpuset is empty, and takes no process until it is filled
      for file in cpuset.cpus cpuset.mems; do
        cat "$folder/../$file" >"$folder/$file"
        cat "$folder/$file" >"$folder/node$1/$file"
      done
    fi
    echo 0 >"$folder/node$1/cgroup.procs"
  done
  exec unshare --cgroup "$0" node "$1"
}

mount_controllers() {
  local controller
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in "${CONTROLLERS[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    case $controller in
      unified) mount -t cgroup2 none /sys/fs/cgroup/unified ;;
      systemd) mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd ;;
      *) mount -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller" ;;
    esac
  done
}

mount_node() { # FOLDER
  local setting
  # A new /sys, whose cgroup mounts show this node's subtree alone.
  umount -R /sys
  mount -t sysfs -o ro sysfs /sys
  if $LIMITS; then mount_controllers; else mount -t cgroup2 none /sys/fs/cgroup; fi
  # These are the node's own. A hostPath anywhere else is the real machine's.
  mount -t tmpfs tmpfs /run
  mount -t tmpfs tmpfs /dev/shm
  mount --bind "$1/lib" /var/lib
  mount --bind "$1/log" /var/log
  # The kubelet insists on these machine-wide settings, so it is shown private copies.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"$1/${setting//\//.}"
    mount --bind "$1/${setting//\//.}" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared / # unshare made every mount private first, so nothing spreads outwards
}

configure_node() { # N FOLDER
  cat >"$2/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipMasq": false,
 "ipam": {"type": "host-local", "subnet": "${NODE_PODS/N/$1}", "routes": [{"dst": "$ANYWHERE"}]}}]}
END
  cat >"$2/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:local"
restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
disable_apparmor = true
$($LIMITS || echo 'disable_cgroup = true')
cni = {bin_dir = "$DEBIAN/usr/lib/cni", conf_dir = "$2/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = {runtime_type = "io.containerd.runc.v2"}
# A test may put NVIDIA's runtime there.
nvidia = {runtime_type = "io.containerd.runc.v2", options = {BinaryName = "/var/lib/nvidia-container-runtime"}}
END
  cat >"$2/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
cgroupDriver: cgroupfs
$($LIMITS || printf 'cgroupsPerQOS: false\nenforceNodeAllocatable: [none]')
featureGates: {ImageVolume: $IMAGE_VOLUMES}
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
resolvConf: ""
volumePluginDir: /var/lib/kubelet/flex
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi, nodefs.available: 0%, imagefs.available: 0%}
END
  cat >"$2/proxy.yaml" <<END
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$STATE/proxy.conf"}
mode: nftables
clusterCIDR: $PODS
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s} # these are machine-wide
END
}

node() { # N
  local folder=$STATE/node$1 address=${NODE_IP/N/$1} archive
  [ "$1" != "$OLD_NODE" ] || PATH=$DEBIAN/usr/bin:$PATH
  mkdir -p "$folder"/{lib,log,cni}
  hostname "node$1"
  retry 30 ip link show eth0
  join_network eth0 "$address"
  ip route add default via $API_IP
  mount_node "$folder"
  configure_node "$1" "$folder"

  background "containerd$1" containerd --config "$folder/containerd.toml"
  retry 60 test -S /run/containerd/containerd.sock
  for archive in "$STATE"/images/*; do ctr -n k8s.io images import "$archive"; done
  retry 180 kubectl get --raw /readyz
  background "kubelet$1" kubelet --config "$folder/kubelet.yaml" --kubeconfig "$STATE/node$1.conf" --node-ip "$address"
  retry 120 kubectl get node "node$1"
  PATH=$DEBIAN/usr/sbin:$PATH LD_LIBRARY_PATH=$DEBIAN/usr/lib/$(uname -m)-linux-gnu \
    background "proxy$1" kube-proxy --config "$folder/proxy.yaml"
  exec tini-static -- sleep infinity
}

case ${1:-} in
  control-plane | enter-node | node | remove-cgroups) "${1//-/_}" "${@:2}" ;;
  *) echo "this script is run by local.py" >&2; exit 2 ;;
esac
