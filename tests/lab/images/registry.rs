//! Pulls from the reference registry, run privately in the lab's host.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::build::{INDEX, Image, MANIFEST, OURS, Tar, descriptor, digest};
use super::*;

#[test]
fn a_tag_runs_offline_once_cached_and_moves_only_with_a_pull() -> Result<()> {
    let lab = lab()?;
    let registry = Registry::open(&lab)?;
    let (first, tag) = (Image::saying("first")?, format!("{OPEN}/{REPOSITORY}:1"));
    registry.push(&first, "1")?;
    assert_eq!(run(&lab, &tag).read()?, "first\n");

    registry.push(&Image::saying("second")?, "1")?;
    assert_eq!(run(&lab, &tag).read()?, "first\n");
    pull(&lab, &tag).read()?;
    assert_eq!(run(&lab, &format!("{tag}@{}", digest(&first.manifest))).read()?, "first\n");
    assert_complains(run(&lab, &format!("{tag}0")), "check the name and the tag");

    drop(registry);
    assert_complains(pull(&lab, &tag), "cannot reach");
    assert_eq!(run(&lab, &tag).read()?, "second\n");
    Ok(())
}

#[test]
fn an_index_gives_the_image_for_this_machine() -> Result<()> {
    let lab = lab()?;
    let registry = Registry::open(&lab)?;
    let mut entries = Vec::new();
    for architecture in ["s390x", OURS] {
        let image = Image::saying(architecture)?;
        registry.push(&image, architecture)?;
        let mut entry = descriptor(MANIFEST, &image.manifest);
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entries.push(entry);
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries});
        registry.tag(INDEX, index.to_string().as_bytes(), &entries.len().to_string())?;
    }
    assert_complains(run(&lab, &format!("{OPEN}/{REPOSITORY}:1")), "built for [linux/s390x]");
    assert_eq!(run(&lab, &format!("{OPEN}/{REPOSITORY}:2")).read()?, format!("{OURS}\n"));
    Ok(())
}

#[test]
fn plain_http_beyond_loopback_must_be_asked_for() -> Result<()> {
    let lab = lab()?;
    Registry::open(&lab)?.push(&small(), "1")?;
    let _registry = Registry::start(&lab, REMOTE, json!({}))?;
    let image = format!("{REMOTE}/{REPOSITORY}:1");
    assert_complains(pull(&lab, &image), "needs --plain-http");
    pull(&lab, &image).arg("--plain-http").read()?;
    Ok(())
}

#[test]
fn a_private_registry_takes_its_authority_and_dockers_credentials() -> Result<()> {
    let lab = lab()?;
    Registry::open(&lab)?.push(&small(), "1")?;
    let identity = rcgen::generate_simple_self_signed([Lab::HOST.to_string()])?;
    let [certificate, key, users] = ["cert.pem", "key.pem", "users"].map(|name| lab.path(name));
    fs::write(&certificate, identity.cert.pem())?;
    fs::write(&key, identity.signing_key.serialize_pem())?;
    fs::write(&users, HTPASSWD)?;
    let settings = json!({
        "http": {"tls": {"certificate": certificate, "key": key}},
        "auth": {"htpasswd": {"realm": "lab", "path": users}},
    });
    let _registry = Registry::start(&lab, REMOTE, settings)?;
    let image = format!("{REMOTE}/{REPOSITORY}:1");
    let trusting = || pull(&lab, &image).arg("--registry-ca").arg(&certificate);

    assert_complains(pull(&lab, &image), "--registry-ca");
    assert_complains(trusting(), &format!("docker login {REMOTE}"));
    log_in(&lab, json!({"auths": {REMOTE.to_string(): {"auth": STANDARD.encode("ci:wrong")}}}))?;
    assert_complains(trusting(), "401");
    log_in(
        &lab,
        json!({"auths": {format!("https://{REMOTE}"): {"auth": STANDARD.encode(LOGIN)}}}),
    )?;
    trusting().read()?;

    log_in(&lab, json!({"credsStore": "absent", "credHelpers": {REMOTE.to_string(): "lab"}}))?;
    assert_complains(trusting(), "docker-credential-lab");
    let helper = lab.shared().join("docker-credential-lab");
    let script = format!(
        "[ \"$1 $(cat) $(id -u)\" = 'get {REMOTE} 4321' ] &&\n\
         echo '{{\"Username\": \"ci\", \"Secret\": \"sesame\"}}'\n"
    );
    programs::script(&lab, helper, &script)?;
    let path = format!("{}:/usr/bin:/bin", lab.shared().display());
    trusting().env("PATH", path).env("SUDO_UID", "4321").env("SUDO_GID", "4321").read()?;
    Ok(())
}

/// As large registries do, the front wants a token and redirects to storage that must not see it.
#[test]
fn tokens_are_fetched_with_the_login_and_stay_with_the_registry() -> Result<()> {
    let lab = lab()?;
    let registry = Registry::open(&lab)?;
    registry.push(&small(), "1")?;
    let redirect = |to: SocketAddr, path: &str| {
        Response::new(307, "").with("Location", &format!("http://{to}{path}"))
    };
    let storage = lab.serve_in(lab.host(), STORAGE, move |client| {
        client.answer(|request| redirect(OPEN, request.target()))
    })?;
    let front = lab.serve_in(lab.host(), FRONT, move |client| {
        client.answer(|request| {
            let shown = request.header("authorization").unwrap_or_default();
            let challenge = format!(r#"Bearer realm="http://{FRONT}/token",service="a,b""#);
            match request.target() {
                "/token" => Response::new(200, r#"{"access_token": "pass"}"#),
                _ if shown == format!("Basic {}", STANDARD.encode(LOGIN)) => {
                    Response::new(200, r#"{"token": "pass"}"#)
                }
                path if shown == "Bearer pass" => redirect(STORAGE, path),
                _ => Response::new(401, "").with("WWW-Authenticate", &challenge),
            }
        })
    })?;
    let pull = || pull(&lab, &format!("{FRONT}/{REPOSITORY}:1")).arg("--plain-http");

    assert_complains(pull(), "docker login");
    for login in [json!({"auth": STANDARD.encode(LOGIN)}), json!({"identitytoken": "refresh"})] {
        log_in(&lab, json!({"auths": {FRONT.to_string(): login}}))?;
        pull().read()?;
    }
    let query = "/token?scope=repository%3Ateam%2Fagent%3Apull&service=a%2Cb";
    assert!(front.requests().iter().any(|request| request.target() == query));
    assert!(storage.requests().iter().any(|request| request.target().contains("/blobs/")));
    assert!(storage.requests().iter().all(|request| request.header("authorization").is_none()));
    Ok(())
}

#[test]
fn a_registry_cannot_swap_a_pinned_image_or_write_to_the_terminal() -> Result<()> {
    let lab = lab()?;
    lab.serve_in(lab.host(), FRONT, |client| {
        client.answer(|request| match request.target().contains("sha256") {
            true => Response::new(200, small().manifest),
            false => Response::new(400, r#"{"errors": [{"message": "\u001b[2J"}]}"#),
        })
    })?;
    let pull = |version: &str| pull(&lab, &format!("{FRONT}/a{version}")).arg("--plain-http");
    assert_complains(pull(&format!("@{}", digest(b"another"))), "the manifest is damaged");
    assert_complains(pull(":1"), r"(\u{1b}[2J)");
    Ok(())
}

fn small() -> Image {
    Image::new(json!({}), [Tar::new().file("a", "")])
}

pub(super) fn log_in(lab: &Lab, config: Value) -> Result<()> {
    fs::create_dir_all(lab.path("docker"))?;
    Ok(fs::write(lab.path("docker/config.json"), config.to_string())?)
}

/// A `docker-registry` process. All of a lab's have the same storage.
struct Registry<'a> {
    lab: &'a Lab,
    process: Child,
}

impl<'a> Registry<'a> {
    /// The one that takes pushes.
    fn open(lab: &'a Lab) -> Result<Self> {
        Self::start(lab, OPEN, json!({}))
    }

    fn start(lab: &'a Lab, address: SocketAddr, mut settings: Value) -> Result<Self> {
        settings["version"] = json!("0.1");
        settings["http"]["addr"] = json!(address);
        settings["storage"] = json!({"filesystem": {"rootdirectory": lab.path("registry")}});
        fs::write(lab.path("registry.yml"), settings.to_string())?;
        let serve =
            lab.host().command("docker-registry").arg("serve").arg(lab.path("registry.yml"));
        let process = serve.with(|it| it.stdout(Stdio::null()).stderr(Stdio::null())).spawn();
        let registry = Self { lab, process: process.context("`make setup` provides it")? };
        wait_until("the registry listen", || lab.host().connect(address).is_ok())?;
        Ok(registry)
    }

    fn push(&self, image: &Image, tag: &str) -> Result<()> {
        for blob in image.stored.iter().chain([&image.config]) {
            let begin = ["-XPOST", "-w%header{location}", &url("blobs/uploads/")];
            let upload = format!("{}&digest={}", self.curl().args(begin).read()?, digest(blob));
            self.put(&upload, "application/octet-stream", blob)?;
        }
        self.tag(MANIFEST, &image.manifest, tag)
    }

    fn tag(&self, kind: &str, manifest: &[u8], tag: &str) -> Result<()> {
        self.put(&url(&format!("manifests/{tag}")), kind, manifest)
    }

    fn put(&self, url: &str, kind: &str, body: &[u8]) -> Result<()> {
        fs::write(self.lab.path("body"), body)?;
        let put = self.curl().args([url, "-H", &format!("Content-Type: {kind}"), "-T"]);
        Ok(put.arg(self.lab.path("body")).read().map(drop)?)
    }

    fn curl(&self) -> Command {
        without_proxy(self.lab.host().command("curl")).args(["-sS", "--fail-with-body"])
    }
}

impl Drop for Registry<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn url(path: &str) -> String {
    format!("http://{OPEN}/v2/{REPOSITORY}/{path}")
}

const fn at(address: Ipv4Addr, port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(address), port)
}

const OPEN: SocketAddr = at(Ipv4Addr::LOCALHOST, 5000);
const FRONT: SocketAddr = at(Ipv4Addr::LOCALHOST, 5001);
const STORAGE: SocketAddr = at(Ipv4Addr::LOCALHOST, 5002);
/// In the lab's host too, but not on loopback.
const REMOTE: SocketAddr = at(Lab::HOST, 5003);
const REPOSITORY: &str = "team/agent";
const LOGIN: &str = "ci:sesame";
/// [`LOGIN`], under bcrypt.
const HTPASSWD: &str = "ci:$2b$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW\n";
