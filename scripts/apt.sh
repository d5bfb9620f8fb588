# shellcheck shell=sh
# What the setup scripts share. They set $root, the top of the repository, and source this file.

has() { command -v "$1" >/dev/null; }

as_root() { "${root:?}/scripts/as-root" "$@"; }

apt() { as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@" </dev/null >&2; }

# --no-remove: a conflict with something installed is an error, for its owner to settle.
apt_install() { apt install --yes --no-install-recommends --no-remove "$@"; }

apt_offers() { apt-cache show "$1" 2>/dev/null | grep -q '^Package:'; }

# unpack PACKAGE: its files go to $scratch and none of its scripts runs. Call it in a subshell,
# whose end removes them.
unpack() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    (cd "$scratch" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$1" >&2)
    dpkg-deb --extract "$scratch"/*.deb "$scratch"
}

# shellcheck disable=SC2016 # apt expands the field
mirror_of() { apt-get indextargets --format '$(REPO_URI)' "Codename: $1" 'Identifier: Packages' 'Origin: Debian' | head -n 1; }

# Apt takes a backport only when asked for it, and from then on follows its security fixes.
add_backports() {
    if apt-cache policy | grep -q n=bookworm-backports; then
        return
    fi
    mirror=$(mirror_of bookworm)
    if [ -z "$mirror" ]; then
        echo "setup: no Debian mirror among apt's sources; add bookworm-backports to them" >&2
        exit 1
    fi
    list=/etc/apt/sources.list.d/bookworm-backports.list
    echo "setup: adding $list" >&2
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" |
        as_root tee "$list" >/dev/null
    apt update
}
