//! The default root's `/etc`: what the host's programs need in order to work.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use memchr::memmem;
use outgate_api::roles::Credentials;

use super::packages;
use crate::error::{During, Error};
use crate::unprivileged::act_as;

/// What is copied from the host's `/etc`, in the layouts of Debian, Fedora and Arch. Settings that
/// often hold credentials (`gitconfig`, `npmrc`, `pip.conf`, Maven's `settings.xml`) are left out.
#[rustfmt::skip]
const COPIED: &[&str] = &[
    // The C library and the system's identity.
    "debian_version", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "locale.alias", "localtime",
    "os-release", "protocols", "services", "timezone",
    // CA roots and TLS settings.
    "ca-certificates/extracted", "crypto-policies/back-ends", "gnutls/config",
    "pki/ca-trust/extracted", "pki/java", "pki/tls/cert.pem", "pki/tls/certs", "pki/tls/openssl.cnf",
    "pki/tls/openssl.d", "ssl/ca-bundle.pem", "ssl/cert.pem", "ssl/certs", "ssl/openssl.cnf",
    // Tools.
    "fonts/fonts.conf", "inputrc", "magic", "maven/logging", "maven/m2.conf", "mime.types", "terminfo",
];
/// The settings that programs in `/usr` cannot start without, or behave differently without. An
/// operator may have added to them, so a file that seems to hold a credential is left out.
#[rustfmt::skip]
const SETTINGS: &[&str] = &[
    // The system's tables.
    "alpine-release", "arch-release", "dpkg/origins", "ethertypes", "fedora-release", "gai.conf",
    "host.conf", "lsb-release", "magic.mime", "mailcap", "manpath.config", "netconfig",
    "redhat-release", "rpc", "shells", "system-release",
    // Browsers, without their policies, and what they draw with.
    "chromium.d", "chromium/chromium.conf", "chromium/initial_preferences",
    "chromium/master_preferences", "firefox/pref", "firefox/syspref.js", "firefox-esr",
    "fonts/conf.avail", "fonts/conf.d", "fonts/local.conf", "glvnd", "gtk-2.0", "gtk-3.0", "OpenCL",
    "vulkan", "X11/rgb.txt",
    // Documents and pictures.
    "asciidoc", "ghostscript", "groff", "ImageMagick-6", "ImageMagick-7", "libreoffice", "lynx",
    "matplotlibrc", "papersize", "paperspecs", "sgml", "texmf", "w3m", "xml",
    // Languages, debuggers and editors.
    "clang", "dotnet", "emacs", "gdb", "gprofng.rc", "groovy", "julia", "mono", "nanorc",
    "octave.conf", "perl/sitecustomize.pl", "php", "php.d", "php.ini", "R", "vim", "vimrc",
];
/// Folders whose names carry a version, such as `python3.11` and `java-17-openjdk`.
const COPIED_BY_PREFIX: [&str; 2] = ["java", "python3"];
const NSSWITCH: &str = "passwd: files\ngroup: files\nhosts: files dns\n";
/// How the names of credentials end.
const CREDENTIAL_NAMES: [&str; 8] =
    ["_key", "_pat", "_pw", "apikey", "passwd", "password", "secret", "token"];

/// What was found at a path of the host.
enum Found {
    Link(PathBuf),
    Folder,
    File(Vec<u8>),
}

/// Fills the `/etc` of the root in `top` with what `reader` can read in the host's. Only we have
/// written there, so plain paths are safe.
pub(super) fn borrow_from_host(
    top: &Path,
    has_packages: bool,
    reader: &Credentials,
) -> Result<(), Error> {
    let paths = borrowed(has_packages).during("list /etc")?;
    let read_all = || {
        let mut all = Vec::new();
        for path in paths {
            let mut settings = SETTINGS.iter().chain(packages::SETTINGS);
            let is_setting = settings.any(|name| path.strip_prefix("/etc") == Ok(name.as_ref()));
            read(path, if is_setting { holds_credential } else { holds_key }, &mut all)?;
        }
        Ok(all)
    };
    for (path, found) in act_as(reader, read_all).during("read /etc")? {
        let inside = top.join(path.strip_prefix("/").unwrap_or(&path));
        let write = || match &found {
            Found::Link(target) => symlink(target, &inside),
            Found::Folder => fs::create_dir(&inside),
            Found::File(contents) => fs::write(&inside, contents),
        };
        let parent = inside.parent().filter(|it| !it.exists());
        parent
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| write())
            .during(format_args!("copy {} into the sandbox", path.display()))?;
    }
    fs::create_dir_all(top.join("etc"))
        .and_then(|()| fs::write(top.join("etc/nsswitch.conf"), NSSWITCH))
        .and_then(|()| symlink("../proc/self/mounts", top.join("etc/mtab")))
        .during("write the sandbox's /etc")
}

/// The paths that are copied from the host, if it has them.
pub(super) fn borrowed(has_packages: bool) -> io::Result<Vec<PathBuf>> {
    let versioned = fs::read_dir("/etc")?.flatten().filter(|entry| {
        let name = entry.file_name();
        COPIED_BY_PREFIX.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    });
    let listed =
        COPIED.iter().chain(SETTINGS).chain(packages::SETTINGS.iter().filter(|_| has_packages));
    let listed = listed.map(|name| Path::new("/etc").join(name));
    Ok(listed.chain(versioned.map(|entry| entry.path())).collect())
}

/// Adds links, and the files and folders that everyone may read, but no file that `is_secret`.
fn read(
    path: PathBuf,
    is_secret: fn(&[u8]) -> bool,
    all: &mut Vec<(PathBuf, Found)>,
) -> io::Result<()> {
    let added = (|| {
        let metadata = path.symlink_metadata()?;
        let is_public = metadata.mode() & 0o004 != 0;
        if metadata.is_symlink() {
            all.push((path.clone(), Found::Link(fs::read_link(&path)?)));
        } else if metadata.is_dir() && is_public {
            let mut entries = fs::read_dir(&path)?;
            all.push((path.clone(), Found::Folder));
            entries.try_for_each(|entry| read(entry?.path(), is_secret, all))?;
        } else if metadata.is_file() && is_public {
            let contents = Some(fs::read(&path)?).filter(|it| !is_secret(it));
            all.extend(contents.map(|it| (path.clone(), Found::File(it))));
        }
        io::Result::Ok(())
    })();
    // The host may lack it, or a package manager may be replacing it.
    let left_out = [ErrorKind::NotFound, ErrorKind::NotADirectory, ErrorKind::PermissionDenied];
    match added {
        Err(error) if !left_out.contains(&error.kind()) => {
            Err(io::Error::other(format!("{}: {error}", path.display())))
        }
        Ok(()) | Err(_) => Ok(()),
    }
}

fn holds_key(contents: &[u8]) -> bool {
    memmem::find(contents, b"PRIVATE KEY-----").is_some()
}

/// Whether there is a key, a URL with a login, or a value for a name such as `API_TOKEN`. Comments
/// count, since an old password is often left in one.
fn holds_credential(contents: &[u8]) -> bool {
    let text = String::from_utf8_lossy(contents).to_ascii_lowercase();
    let has_login = text.split("://").skip(1).any(|rest| {
        rest.split(|c: char| c.is_whitespace() || "/\"'".contains(c))
            .take(1)
            .any(|it| it.contains('@'))
    });
    let is_given = |rest: &str| {
        let is_filler = |c: char| " \t\"'".contains(c);
        let value = rest.trim_start_matches(is_filler).strip_prefix(['=', ':']);
        value.is_some_and(|it| it.trim_start_matches(is_filler).starts_with(|c: char| c > ' '))
    };
    holds_key(contents)
        || has_login
        || CREDENTIAL_NAMES.iter().any(|name| text.split(name).skip(1).any(is_given))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn keys_and_private_files_are_not_copied() {
        let folder = tempfile::tempdir().unwrap();
        let (from, mut all) = (folder.path().join("from"), Vec::new());
        fs::create_dir(&from).unwrap();
        fs::set_permissions(&from, fs::Permissions::from_mode(0o755)).unwrap();
        for (name, mode, text) in [
            ("root.pem", 0o644, "-----BEGIN CERTIFICATE-----"),
            ("server.pem", 0o644, "-----BEGIN CERTIFICATE-----\n-----BEGIN EC PRIVATE KEY-----"),
            ("password", 0o640, "secret"),
        ] {
            fs::write(from.join(name), text).unwrap();
            fs::set_permissions(from.join(name), fs::Permissions::from_mode(mode)).unwrap();
        }

        read(from.clone(), holds_key, &mut all).unwrap();

        let paths: Vec<_> = all.into_iter().map(|(path, _)| path).collect();
        assert_eq!(paths, [from.clone(), from.join("root.pem")]);
    }

    #[test]
    fn a_setting_with_a_credential_is_told_from_one_without() {
        for (text, is_secret) in [
            ("export SERVICE_API_KEY=\"abc\"", true),
            ("# GITHUB_PAT = abc", true),
            ("{\"token\": \"abc\"}", true),
            ("FLAGS=--proxy-server=http://me:abc@proxy.test:3128", true),
            ("mysqli.default_pw =\nengine = On", false),
            ("FLAGS=--password-store=basic # https://example.com/@list", false),
        ] {
            assert_eq!(holds_credential(text.as_bytes()), is_secret, "{text}");
        }
    }
}
