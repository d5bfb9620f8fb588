//! A git server that speaks the smart HTTP protocol.

use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use outgate_lab::{Origin, Request};

use super::{Lab, Response, Result};

/// Serves the repositories in the lab's folder `www`, to clients with this `Authorization` only.
pub(crate) fn private(lab: &Lab, name: &str, login: &'static str) -> Result<Origin> {
    let root = lab.path("www");
    Ok(lab.web(lab.name(name), move |request| {
        if request.header("authorization") != Some(login) {
            return Response::new(401, "").with("WWW-Authenticate", "Basic realm=\"forge\"");
        }
        backend(&root, request).unwrap_or_else(|error| Response::new(500, error.to_string()))
    })?)
}

/// Runs `git http-backend` as a CGI program.
pub(crate) fn backend(root: &Path, request: &Request) -> io::Result<Response> {
    let (path, query) = request.target().split_once('?').unwrap_or((request.target(), ""));
    let header = |name| request.header(name).unwrap_or_default();
    let mut child = Command::new("/usr/bin/git")
        .arg("http-backend")
        .env_clear()
        .env("GIT_PROJECT_ROOT", root)
        .envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REQUEST_METHOD", request.head.split(' ').next().unwrap_or_default()),
            ("PATH_INFO", path),
            ("QUERY_STRING", query),
            ("CONTENT_TYPE", header("content-type")),
            ("HTTP_CONTENT_ENCODING", header("content-encoding")),
            ("HTTP_GIT_PROTOCOL", header("git-protocol")),
        ])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(&request.body)));
        child.wait_with_output()
    })?;
    let end = output.stdout.windows(4).position(|four| four == b"\r\n\r\n");
    let (head, body) = output.stdout.split_at(end.ok_or(io::ErrorKind::InvalidData)? + 4);
    let head = String::from_utf8_lossy(head);
    let fields = || head.lines().filter_map(|line| line.split_once(": "));
    let status = fields().find(|it| it.0 == "Status").and_then(|it| it.1.get(..3)?.parse().ok());
    let response = Response::new(status.unwrap_or(200), body);
    Ok(fields().fold(response, |response, (name, value)| response.with(name, value)))
}
