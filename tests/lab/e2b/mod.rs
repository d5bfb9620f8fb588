//! `outgate serve`, with E2B's own SDKs as its clients. Their tests are in `tests/e2b`.

mod operating;
mod safety;
mod sdks;

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Stdio};

use outgate_lab::{Command, Process};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const KEY: &str = "e2b_0123456789abcdef0123456789abcdef";
const OTHER_KEY: &str = "e2b_fedcba9876543210fedcba9876543210";
const DOMAIN: &str = "sandboxes.test";
const PORT: u16 = 8080;
const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The environment of the newest Python SDKs, and that of the pair which the OpenAI Agents SDK pins.
const NEWEST: &str = "e2b-newest";
const PINNED: &str = "e2b-agents";

/// A server in a lab. Dropping it removes the sandboxes that are left.
struct Server<'a> {
    lab: &'a Lab,
    broker: Child,
    has_tls: bool,
}

impl<'a> Server<'a> {
    /// It is routed by URL, in plain HTTP.
    fn start(lab: &'a Lab, flags: &str) -> Result<Self> {
        Self::start_as(lab, lab.outgate_inspecting(), flags)
    }

    /// It is routed by name, with TLS.
    fn by_name(lab: &'a Lab, flags: &str) -> Result<Self> {
        let names = format!("*.{DOMAIN}");
        fs::write(lab.path("tls.pem"), lab.authority().identity(&names)?)?;
        fs::write(lab.path("resolv.conf"), format!("nameserver {}\n", Lab::RESOLVER))?;
        lab.resolver().set(&names, [Ipv4Addr::LOCALHOST.into()]);
        Self::start(lab, &format!("--domain {DOMAIN} --cert tls.pem --key tls.pem {flags}"))
    }

    fn start_as(lab: &'a Lab, outgate: Command, flags: &str) -> Result<Self> {
        if !lab.path("keys").exists() {
            live::write_policy(
                lab,
                lab.path("keys"),
                format!("{KEY} first\n{OTHER_KEY} second\n"),
            )?;
        }
        let log = File::create(lab.path("serve.log"))?;
        let listen = if flags.contains("--listen") {
            String::new()
        } else {
            format!("--listen 127.0.0.1:{PORT}")
        };
        let serve =
            outgate.args(format!("serve --key-file keys {listen} {flags}").split_whitespace());
        let broker = serve
            .with(|it| it.current_dir(lab.path("")).stdout(Stdio::null()).stderr(log))
            .spawn()?;
        let server = Self { lab, broker, has_tls: flags.contains("--cert") };
        let listens =
            || lab.host().enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, PORT)).is_ok());
        wait_until("the server listen", || listens().unwrap_or_default())
            .with_context(|| server.log())?;
        Ok(server)
    }

    fn log(&self) -> String {
        fs::read_to_string(self.lab.path("serve.log")).unwrap_or_default()
    }

    fn process(&self) -> Process {
        Process(self.broker.id())
    }

    /// Ends it, and leaves its sandboxes.
    fn stop(mut self, signal: Signal) -> Result<()> {
        let child = self.process().child("__server")?;
        self.process().signal(signal)?;
        self.broker.wait()?;
        wait_until("the server end", || !child.is_alive())?;
        std::mem::forget(self);
        Ok(())
    }

    /// Runs a program of `target/tools` with the SDKs' variables, and returns all that it printed.
    fn client(&self, program: &str, args: &[&str]) -> Result<String> {
        let (lab, url) = (self.lab, format!("http://127.0.0.1:{PORT}"));
        let mut client = lab.host().command(format!("{REPOSITORY}/target/tools/{program}"));
        client = client.with(|it| it.env_clear().current_dir(format!("{REPOSITORY}/tests/e2b")));
        client = client
            .env("E2B_API_KEY", KEY)
            .env("OTHER_KEY", OTHER_KEY)
            .env("HOST_FILE", lab.path("keys"));
        client = client.env("NODE_PATH", format!("{REPOSITORY}/target/tools/e2b-js/node_modules"));
        client = client
            .env("PYTHONPYCACHEPREFIX", format!("{REPOSITORY}/target/tools/pycache"))
            .args(args);
        let output = if self.has_tls {
            client = client.env("E2B_DOMAIN", format!("{DOMAIN}:{PORT}"));
            let ca = lab.shared().join("ca.pem");
            lab.with_host_file("resolv.conf", || {
                client.env("SSL_CERT_FILE", &ca).env("NODE_EXTRA_CA_CERTS", &ca).output()
            })??
        } else {
            client.env("E2B_API_URL", &url).env("E2B_SANDBOX_URL", &url).output()?
        };
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        anyhow::ensure!(output.status.success(), "{said}\nThe server said:\n{}", self.log());
        Ok(said)
    }

    /// Runs modules of `tests/e2b/sdk_tests`.
    fn suite(&self, environment: &str, modules: &str) -> Result<()> {
        let line = format!("-m unittest sdk_tests.{}", modules.replace(' ', " sdk_tests."));
        let said =
            self.client(&format!("{environment}/bin/python"), &Vec::from_iter(line.split(' ')))?;
        anyhow::ensure!(!said.contains("Ran 0 tests") && !said.contains("skipped"), "{said}");
        Ok(())
    }

    /// Runs code with the newest SDK, and returns what it printed.
    fn python(&self, code: &str) -> Result<String> {
        let code = format!("from e2b_code_interpreter import Sandbox\n{code}");
        Ok(self.client(&format!("{NEWEST}/bin/python"), &["-c", &code])?.trim().into())
    }

    /// One request to the control API with [`KEY`], and the status and the body of its answer.
    fn call(&self, method: &str, path: &str, body: &str) -> Result<(u16, Value)> {
        fs::write(self.lab.path("body"), body)?;
        let curl = self.lab.host().command("curl").args([
            "-s",
            "--noproxy",
            "*",
            "-w",
            "\n%{http_code}",
            "-X",
            method,
        ]);
        let curl = curl
            .args(["-H", &format!("X-API-KEY: {KEY}"), "--data-binary"])
            .arg(format!("@{}", self.lab.path("body").display()));
        let said = curl.arg(format!("http://127.0.0.1:{PORT}{path}")).read()?;
        let (body, status) = said.rsplit_once('\n').context("no status")?;
        Ok((status.parse()?, serde_json::from_str(body).unwrap_or_default()))
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let names = fs::read_dir(self.lab.path("run/lasting")).into_iter().flatten().flatten();
        for name in names.map(|entry| entry.file_name()) {
            let _ = self.lab.outgate().arg("rm").arg(name).output();
        }
        let _ = self.process().signal(Signal::TERM);
        let _ = self.broker.wait();
    }
}

/// One that trusts the lab's origins, as the server's own gateway would.
fn daemon(lab: &Lab) -> Result<outgate_lab::Daemon> {
    Ok(lab.daemon_with(|it| it.env("OUTGATE_UPSTREAM_CA", lab.shared().join("ca.pem")))?)
}

/// A host that sends each request's head back.
fn echo(lab: &Lab) -> Result<outgate_lab::Origin> {
    Ok(lab.web(lab.name("echo.example.test"), |request| Response::new(200, request.head.clone()))?)
}
