//! A mirror of Debian and npm packages that the tests make.

use outgate_lab::Origin;

use super::{Lab, Result};
use crate::tools::{prepare, serve_files};

pub(crate) struct Mirror<'a> {
    lab: &'a Lab,
    host: &'static str,
    origin: Origin,
}

impl<'a> Mirror<'a> {
    pub(crate) fn start(lab: &'a Lab, host: &'static str) -> Result<Self> {
        prepare(lab, "mkdir -p www/debian www/npm")?;
        Ok(Self { lab, host, origin: serve_files(lab, host)? })
    }

    /// Its line in `sources.list`.
    pub(crate) fn apt_source(&self) -> String {
        format!("deb [trusted=yes] https://{}/debian ./", self.host)
    }

    /// Publishes `NAME.deb` and its dependency `NAME-data.deb`.
    ///
    /// The program `NAME` prints `hello from NAME`, which the dependency holds. `NAME-id` is `id`,
    /// setuid root. The maintainer script makes the user `NAME`, who owns `/var/lib/NAME`.
    pub(crate) fn publish_deb(&self, name: &str) -> Result<()> {
        prepare(self.lab, &format!("name={name}\n{BUILD_DEBS}\n{INDEX}"))
    }

    /// Publishes the packages that are in this folder.
    pub(crate) fn publish_debs_in(&self, folder: &str) -> Result<()> {
        prepare(self.lab, &format!("cp '{folder}'/*.deb www/debian\n{INDEX}"))
    }

    /// Publishes `NAME.tgz` below `/npm/`. Its program `NAME` prints `hello from NAME`.
    pub(crate) fn publish_npm(&self, name: &str) -> Result<()> {
        prepare(self.lab, &format!("name={name} host={}\n{BUILD_NPM}", self.host))
    }

    /// How many times a file of this name was asked for.
    pub(crate) fn downloads(&self, file: &str) -> usize {
        let requests = self.origin.requests();
        requests.iter().filter(|it| it.target().rsplit('/').next() == Some(file)).count()
    }
}

const BUILD_DEBS: &str = r#"umask 022
    for package in $name $name-data; do
        mkdir -p $package/DEBIAN
        printf '%s\n' "Package: $package" 'Version: 1.0' 'Architecture: all' \
            'Maintainer: Lab <lab@example.test>' 'Description: a test' > $package/DEBIAN/control
    done
    mkdir -p $name/usr/bin $name-data/usr/share/$name
    echo "hello from $name" > $name-data/usr/share/$name/greeting
    echo "Depends: $name-data" >> $name/DEBIAN/control
    printf '%s\n' '#!/bin/sh' "cat /usr/share/$name/greeting" > $name/usr/bin/$name
    printf '%s\n' '#!/bin/sh -e' "useradd --system $name" "install -d -o $name /var/lib/$name" \
        > $name/DEBIAN/postinst
    chmod 755 $name/usr/bin/$name $name/DEBIAN/postinst
    install -m 4755 /usr/bin/id $name/usr/bin/$name-id
    for package in $name $name-data; do
        dpkg-deb -Zgzip --root-owner-group --build $package www/debian/$package.deb
    done"#;

const INDEX: &str = r#"cd www/debian
    dpkg-scanpackages . > Packages
    printf 'Date: %s\nSHA256:\n %s %s Packages\n' "$(date -Ru -d @0)" \
        "$(sha256sum < Packages | cut -c-64)" "$(wc -c < Packages)" > Release"#;

const BUILD_NPM: &str = r#"mkdir -p $name/package
    about="\"name\": \"$name\", \"version\": \"1.0.0\", \"bin\": {\"$name\": \"main\"}"
    echo "{$about}" > $name/package/package.json
    printf '%s\n' '#!/bin/sh' "echo hello from $name" > $name/package/main
    tar -C $name -czf www/npm/$name.tgz package
    dist="\"dist\": {\"tarball\": \"https://$host/npm/$name.tgz\"}"
    echo "{\"name\": \"$name\", \"dist-tags\": {\"latest\": \"1.0.0\"},
           \"versions\": {\"1.0.0\": {$about, $dist}}}" > www/npm/$name"#;
