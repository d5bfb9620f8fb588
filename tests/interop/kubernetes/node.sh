#!/bin/sh
# A cluster of one node, until standard input closes. The test starts it in the lab's host, in a
# folder that has the configs, with the programs on PATH.
#
# The node sees private mounts, processes and cgroups, and no tunable of the kernel that it could set.
set -eu

groups=/sys/fs/cgroup
here=$PWD

# Each hierarchy of cgroups, as the folder of the group that we are in.
own_groups() {
    if [ -e $groups/cgroup.controllers ]; then
        # Under cgroup v2 only the root may hold both processes and groups.
        echo $groups
        return
    fi
    while IFS=: read -r _ controllers path; do
        folder=${controllers#name=}
        [ ! -d "$groups/${folder:-unified}$path" ] || echo "$groups/${folder:-unified}$path"
    done </proc/self/cgroup
}

outside() {
    name=$(basename "$(dirname "$here")")
    made=$(own_groups | sed "s|\$|/$name|")
    for group in $made; do
        mkdir "$group"
        for file in cpuset.cpus cpuset.mems; do
            [ ! -e "$group/$file" ] || cat "$group/../$file" >"$group/$file"
        done
    done
    trap remove_groups EXIT
    # A Ctrl-C ends the test, and with it our input; we stay to clean up.
    trap : INT TERM
    # shellcheck disable=SC2016,SC2086 # for the inner shell; a list of words
    sh -ec 'for group; do echo $$ >"$group/cgroup.procs"; done
        exec unshare --mount --cgroup --uts --ipc --pid --kill-child --mount-proc sh "$0" inside' \
        "$0" $made
}

remove_groups() {
    for _ in $(seq 100); do
        # shellcheck disable=SC2086 # a list of words
        ! find $made -depth -type d -exec rmdir {} + 2>/dev/null || return 0
        sleep 0.1
    done
}

# Mounted afresh, each hierarchy has our own group for its root.
confine_groups() {
    if [ -e $groups/cgroup.controllers ]; then
        umount $groups
        mount -t cgroup2 cgroup2 $groups
        mkdir $groups/init
        echo $$ >$groups/init/cgroup.procs
        return
    fi
    awk '$3 ~ /^cgroup/ { print $2, $3, $4 }' /proc/mounts >hierarchies
    while read -r point type options; do
        umount "$point"
        mount -t "$type" -o "$options" cgroup "$point"
    done <hierarchies
}

# The kubelet insists on these values, so it is shown files that have them.
confine_tunables() {
    for folder in kernel vm fs; do
        mount --bind -o ro /proc/sys/$folder /proc/sys/$folder
    done
    for pair in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p "$here")
        echo "${pair#*=}" >"$file"
        mount --bind -o ro "$file" "/proc/sys/${pair%=*}"
    done
}

confine_files() {
    mkdir -p etc etc.work lib/outgate log opt ../state
    mount -t overlay -o "lowerdir=/etc,upperdir=$here/etc,workdir=$here/etc.work" overlay /etc
    mount -t tmpfs tmpfs /run
    mkdir -p /etc/cni/net.d
    mount --bind net.d /etc/cni/net.d
    mount --bind opt /opt
    mount --bind log /var/log
    mount --bind lib /var/lib
    mount --bind ../state /var/lib/outgate
    # They were made private first, so they are shared within the node alone.
    mount --make-rshared /
}

# image NAME:TAG ENTRYPOINT PROGRAM...: an image of these programs and their libraries.
image() {
    tag=$1 entrypoint=$2
    shift 2
    work=$(mktemp -d -p "$here")
    mkdir -p "$work/root/usr/local/bin"
    cp "$@" "$work/root/usr/local/bin"
    for library in $(ldd "$@" 2>/dev/null | grep -o '/[^ ]* (' | tr -d '('); do
        cp --parents --dereference "$library" "$work/root"
    done
    [ ! -e "$work/root/usr/local/bin/busybox" ] || for applet in sh sleep httpd wget timeout; do
        ln -s busybox "$work/root/usr/local/bin/$applet"
    done
    tar -C "$work/root" -cf "$work/layer.tar" .
    cat >"$work/config.json" <<JSON
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"Entrypoint": $entrypoint, "Env": ["PATH=/usr/local/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$work/layer.tar" | cut -c-64)"]}}
JSON
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$tag\"], \"Layers\": [\"layer.tar\"]}]" \
        >"$work/manifest.json"
    tar -C "$work" -cf - manifest.json config.json layer.tar | ctr --namespace k8s.io images import -
    rm -r "$work"
}

start() { "$@" >"/var/log/$1.log" 2>&1 & }

await() {
    for _ in $(seq 240); do
        ! "$@" >/dev/null 2>&1 || return 0
        sleep 0.5
    done
    "$@"
}

inside() {
    confine_groups
    confine_tunables
    confine_files
    hostname node-1
    openssl genrsa -out accounts.key 2048
    echo 'lab,admin,admin,system:masters' >tokens.csv

    start containerd --config containerd.toml
    start etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir /run/certificates \
        --token-auth-file tokens.csv --authorization-mode RBAC \
        --service-account-issuer https://cluster.test --service-account-key-file accounts.key \
        --service-account-signing-key-file accounts.key --service-cluster-ip-range 10.96.0.0/12 \
        --kubelet-preferred-address-types InternalIP --advertise-address "$NODE_ADDRESS"
    await ctr version
    image pause:1 '["sleep", "86400"]' "$(command -v busybox)"
    image busybox:1 null "$(command -v busybox)"
    image outgate:0.1.0 '["outgate"]' "$IMAGE_BINARY"

    await kubectl get --raw /readyz
    start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
        --flex-volume-plugin-dir /run/volume-plugins
    start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
    start kubelet --kubeconfig kubeconfig --config kubelet.yaml --node-ip "$NODE_ADDRESS"
    await kubectl get node node-1
    touch ready
    # As this process ends, the kernel ends every other of the node.
    read -r _ || true
}

"${1:-outside}"
