//! Input past each stated limit, given to a process with little memory and little CPU time.
//!
//! Where the limit is one of size, the input is endless or larger than that memory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::iter;
use std::path::Path;
use std::time::Instant;

use outgate_lab::PATIENCE;
use tar::EntryType;

use crate::delivery::write_stream;
use crate::images::build::{Image, Tar, blob_path};
use crate::support::live::*;
use crate::support::*;

/// A command line, its exit status, and part of what it says.
type Case<'a> = (&'a str, i32, &'a str);

#[test]
fn policies_configs_and_imports() -> Result<()> {
    let lab = capped_lab()?;
    let doubling = (1..60).map(|n| format!("- &a{n} [*a{0}, *a{0}]\n", n - 1));
    fs::write(lab.path("bomb"), format!("- &a0 x\n{}", String::from_iter(doubling)))?;
    fs::write(lab.path("deep"), format!("allow: {}", "[".repeat(1 << 20)))?;
    fs::write(lab.path("aliases"), format!("- &a x\n{}", "- *a\n".repeat(500_001)))?;
    fs::write(lab.path("small"), "allow: [a.test]")?;
    fs::write(lab.path("includes"), "include /dev/zero\n")?;
    let too_large = "larger than 32 MiB";
    check(
        &lab,
        &[
            ("policy check small", 0, ""),
            ("policy check /dev/zero", 2, too_large),
            ("policy check deep", 1, "more than 16 levels"),
            ("policy check aliases", 1, "more than 500000 aliases"),
            ("policy check bomb", 1, "too many values"),
            ("policy diff small /dev/zero", 2, too_large),
            ("--config /dev/zero ps", 2, too_large),
            ("--config deep daemon", 1, "more than 16 levels"),
            ("--config bomb daemon", 1, "too many values"),
            ("policy import --from list /dev/zero", 2, too_large),
            ("policy import --from squid includes", 2, too_large),
            ("policy import --from e2b deep", 2, "more than 16 levels"),
            ("policy import --from e2b bomb", 2, "too many values"),
            ("daemon --upstream-ca /dev/zero", 1, "not a regular file"),
            ("log export --to http://a.test --token-file /dev/zero", 2, "larger than 4 MiB"),
        ],
    )
}

#[test]
fn the_files_of_a_project() -> Result<()> {
    let lab = capped_lab()?;
    for folder in ["large", "many", &"deep/".repeat(19)] {
        fs::create_dir_all(lab.path(folder))?;
    }
    extend(&lab.path("large/package-lock.json"), 8 << 30)?;
    let indexes = (0..1001).map(|n| format!("--extra-index-url https://h{n}.example.com/\n"));
    fs::write(lab.path("many/requirements.txt"), String::from_iter(indexes))?;
    check(
        &lab,
        &[
            ("policy init large", 0, "over 32 MiB"),
            ("policy init deep", 0, "more than 16 folders deep"),
            ("policy init many", 0, "1000"),
        ],
    )
}

#[test]
fn a_line_of_the_journal() -> Result<()> {
    let lab = capped_lab()?;
    let file = write_stream(&lab, 1, 1, 1..=1)?;
    let record = fs::read_to_string(&file)?.replace(r#""seq":1"#, r#""seq":2"#);
    extend(&file, MEMORY_BYTES)?;
    write!(File::options().append(true).open(file)?, "\n{record}")?;
    check(
        &lab,
        &[
            ("log --json", 0, r#""seq":2"#),
            ("log verify", 1, "not a record"),
            ("log export --to -", 0, "2 delivered, 1 dead letters"),
        ],
    )
}

#[test]
fn the_parts_of_an_image() -> Result<()> {
    let lab = capped_lab()?;
    let image = |layers: Vec<Tar>| Image::new(json!({}), layers);
    let small = image(vec![Tar::new().file("a", [0; 8192])]);
    small.write(&lab.path("small"))?;
    let parts = ["index.json".into(), blob_path(&small.manifest), blob_path(&small.config)];
    for (name, part) in ["index", "manifest", "config"].into_iter().zip(parts) {
        small.write(&lab.path(name))?;
        extend(&lab.path(name).join(part), 8 << 30)?;
    }
    image((0..257).map(|_| Tar::new()).collect()).write(&lab.path("layers"))?;
    let named = |name: &[u8], size| {
        let header = Tar::new().entry(EntryType::GNULongName, "x", name, |it| it.set_size(size));
        image(vec![header.file("a", "")])
    };
    named(&vec![b'a'; 2 << 20], 4 << 30).write(&lab.path("headers"))?;
    named(&b"/a".repeat(200), 400).write(&lab.path("depth"))?;
    check(
        &lab,
        &[
            ("image pull oci:index", 2, "larger than 4 MiB"),
            ("image pull oci:manifest", 2, "larger than 4 MiB"),
            ("image pull oci:config", 2, "larger than 4 MiB"),
            ("image pull oci:layers", 2, "over 256 layers"),
            ("image pull oci:headers", 2, "headers"),
            ("image pull oci:depth", 2, "deep"),
            ("image pull oci:small --image-max-size 4kB", 2, "--image-max-size"),
            ("image pull oci:small", 0, ""),
        ],
    )
}

#[test]
fn the_input_of_the_cni_plugin() -> Result<()> {
    let (lab, endless) = (capped_lab()?, File::open("/dev/zero")?);
    let plugin = lab.outgate().args(caps()).arg(OUTGATE).env("CNI_COMMAND", "ADD");
    let output = plugin.with(|it| it.stdin(endless)).output()?;
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert_contains(&String::from_utf8(output.stdout)?, "larger than 4 MiB");
    Ok(())
}

#[test]
fn requests_to_the_api_and_the_openings_of_connections() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    let daemon = lab.daemon(&["--threads=2"])?;
    let guest = guarded(&lab, "box", 0, &format!("allow: [{GOOD}]"))?;
    let (supervisor, worker) = (daemon.process(), daemon.process().child("__worker")?);
    prlimit(&lab, supervisor, caps())?;
    prlimit(&lab, worker, caps())?;

    let put = "PUT /v1/sandboxes/other HTTP/1.1\r\nHost: outgate\r\n";
    for (opening, filler) in [
        (format!("{put}Content-Length: 99999999999\r\n\r\n"), " "),
        (format!("{put}Transfer-Encoding: chunked\r\n\r\nffffffffff\r\n"), " "),
        (format!("{put}Padding: "), "a"),
    ] {
        let stream = std::os::unix::net::UnixStream::connect(lab.path("run/control.sock"))?;
        assert_cut_short(stream, opening.as_bytes(), filler.as_bytes());
    }
    let get = format!("GET / HTTP/1.1\r\nHost: {GOOD}\r\n");
    for (port, opening, filler) in [
        (443, hello::record(&[1, 0xff, 0xff, 0xff]), hello::record(&[0; 1 << 14])),
        (443, hello::record(&[1, 0, 0xff, 0]), hello::record(&[0])),
        (80, b"GET /".into(), b"a".into()),
        (80, format!("{get}Padding: ").into(), b"a".into()),
        (80, get.into(), b"Padding: a\r\n".into()),
    ] {
        assert_cut_short(guest.connect((site.address(), port))?, &opening, &filler);
    }

    assert_eq!(site.visits().len(), 0);
    guest.assert_reaches(&lab, GOOD)?;
    assert!(worker.is_alive() && supervisor.is_alive(), "{}", daemon.log());
    Ok(())
}

/// Its `outgate()` is `prlimit`, so a test names the caps and the binary.
fn capped_lab() -> Result<Lab> {
    Ok(Lab::builder("prlimit").build()?)
}

fn caps() -> [String; 3] {
    [format!("--data={MEMORY_BYTES}"), format!("--cpu={CPU_SECONDS}"), "--core=0".into()]
}

fn check(lab: &Lab, cases: &[Case]) -> Result<()> {
    let mut wrong = Vec::new();
    for &(line, status, words) in cases {
        let command = lab.outgate().args(caps()).arg(OUTGATE).args(line.split(' '));
        // Each thread's stack counts against the cap.
        let command = command.env("OUTGATE_THREADS", "2").env("TOKIO_WORKER_THREADS", "2");
        let output = command.with(|it| it.current_dir(lab.path(""))).output()?;
        let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        if output.status.code() != Some(status) || !said.contains(words) {
            wrong.push(format!("{line}: {}\n{said:.600}", output.status));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

/// The other side hangs up on an endless stream. Until then it may discard what it gets.
#[track_caller]
fn assert_cut_short(mut stream: impl Write, opening: &[u8], filler: &[u8]) {
    let chunk = filler.repeat((64 << 10) / filler.len());
    let deadline = Instant::now() + PATIENCE;
    let mut chunks = iter::repeat(&chunk).take_while(|_| Instant::now() < deadline);
    let sent =
        stream.write_all(opening).and_then(|()| chunks.try_for_each(|it| stream.write_all(it)));
    let kind = sent.map_err(|error| error.kind());
    let is_cut = matches!(kind, Err(io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset));
    assert!(is_cut, "{kind:?} after {}", opening.escape_ascii());
}

/// Pads a file with zeros, which take no room on the disk.
fn extend(path: &Path, bytes: u64) -> Result<()> {
    Ok(File::options().append(true).create(true).open(path)?.set_len(bytes)?)
}

/// `RLIMIT_DATA`: the heap and every other private, writable mapping.
const MEMORY_BYTES: u64 = 128 << 20;
/// Many times what a build without optimisation needs. A busy machine does not use it up.
const CPU_SECONDS: u32 = 30;
