//! An upload: one file as the whole body, perhaps in gzip, or several as the parts of a form.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use flate2::write::MultiGzDecoder;
use futures_util::stream::try_unfold;
use outgate_guest::records::piece;
use serde_json::{Value, json};

use super::filesystem::name_of;
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::body::next_chunk;
use crate::e2b::server::sandbox::Sandbox;
use crate::e2b::server::tool::Running;

/// With a `path`, only that file is written, since a signature may be for it alone.
pub(super) async fn upload(
    sandbox: &Sandbox,
    (user, path): (Option<&str>, Option<&str>),
    headers: &HeaderMap,
    mut body: Body,
) -> Result<Vec<Value>, Problem> {
    if headers.keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(Problem::unsupported("file metadata", "leave the X-Metadata headers out"));
    }
    let text = |name| headers.get(name).map(|it| it.to_str().unwrap_or("?"));
    let boundary = text(CONTENT_TYPE).and_then(|it| multer::parse_boundary(it).ok());
    let mut inflater = match (text(CONTENT_ENCODING), &boundary) {
        (None | Some("identity"), _) => None,
        (Some("gzip"), None) => Some(Inflater::default()),
        (Some(other), _) => {
            return Err(Problem::unsupported(
                &format!("the encoding {other:?} here"),
                "only a raw body can be in gzip",
            ));
        }
    };
    let open = async |path: Option<&str>| {
        let path = path
            .filter(|it| !it.is_empty())
            .ok_or_else(|| Kind::Invalid.because("`path` is missing"))?;
        Running::on_file(sandbox, user, ["write", path, ""]).await
    };

    let Some(boundary) = boundary else {
        let mut file = open(path).await?;
        while let Some(mut chunk) = next_chunk(&mut body).await? {
            while !chunk.is_empty() {
                let bytes = match &mut inflater {
                    Some(inflater) => inflater.take(&mut chunk)?.into(),
                    None => std::mem::take(&mut chunk),
                };
                write(&mut file, &bytes).await?;
            }
        }
        write(&mut file, &inflater.map(Inflater::finish).transpose()?.unwrap_or_default()).await?;
        return Ok(vec![close(file).await?]);
    };

    let (mut form, mut written) = (Multipart::new(body, boundary), Vec::new());
    while let Some(name) = form.next_file().await? {
        if written.len() >= if path.is_some() { 1 } else { MAX_FILES } {
            return Err(Kind::Invalid.because(format!(
                "a form has one file with `path`, and up to {MAX_FILES} without"
            )));
        }
        let mut file = open(path.or(Some(&name))).await?;
        while let Some(chunk) = form.chunk().await? {
            write(&mut file, &chunk).await?;
        }
        written.push(close(file).await?);
    }
    Some(written)
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Kind::Invalid.because("the form has no part named `file`"))
}

async fn write(file: &mut Running, bytes: &[u8]) -> Result<(), Problem> {
    if bytes.is_empty() { Ok(()) } else { file.write(&piece(bytes)).await }
}

async fn close(mut file: Running) -> Result<Value, Problem> {
    file.write(&piece(&[])).await?;
    let path = file.outcome().await?.path;
    Ok(json!({ "name": name_of(&path), "type": "file", "path": path }))
}

/// Undoes gzip a little at a time, however much it expands.
pub(in crate::e2b::server) struct Inflater(MultiGzDecoder<Vec<u8>>);

impl Default for Inflater {
    fn default() -> Self {
        Self(MultiGzDecoder::new(Vec::new()))
    }
}

impl Inflater {
    /// Takes some bytes from the front of `input`, and returns what they stand for.
    pub(in crate::e2b::server) fn take(&mut self, input: &mut Bytes) -> Result<Vec<u8>, Problem> {
        self.0.write_all(&input.split_to(input.len().min(MAX_DEFLATED_BYTES))).map_err(not_gzip)?;
        Ok(std::mem::take(self.0.get_mut()))
    }

    /// The rest, unless the stream was cut short.
    pub(in crate::e2b::server) fn finish(self) -> Result<Vec<u8>, Problem> {
        self.0.finish().map_err(not_gzip)
    }
}

/// The files of a form.
pub(in crate::e2b::server) struct Multipart {
    parser: multer::Multipart<'static>,
    part: Option<multer::Field<'static>>,
    /// What the parser has been given since it last gave anything back. It would keep any amount.
    held: Arc<AtomicUsize>,
}

impl Multipart {
    pub(in crate::e2b::server) fn new(body: Body, boundary: String) -> Self {
        let held = Arc::new(AtomicUsize::new(0));
        let chunks = try_unfold((body, Arc::clone(&held)), async |(mut body, held)| {
            // The parser takes all that is ready before it gives any back.
            tokio::task::yield_now().await;
            let Some(chunk) = next_chunk(&mut body).await.map_err(|it| it.1)? else {
                return Ok(None);
            };
            match held.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_HELD_BYTES {
                true => Err("too much of it lies outside its files".to_owned()),
                false => Ok(Some((chunk, (body, held)))),
            }
        });
        Self { parser: multer::Multipart::new(chunks, boundary), part: None, held }
    }

    /// Moves on to the next part that is named `file`, and returns its file name.
    pub(in crate::e2b::server) async fn next_file(&mut self) -> Result<Option<String>, Problem> {
        loop {
            self.part = None;
            self.part = self.parser.next_field().await.map_err(not_a_form)?;
            match &self.part {
                Some(part) if part.name() != Some("file") => {}
                // Forms spell a quote and a backslash so.
                part => {
                    return Ok(part.as_ref().map(|it| {
                        it.file_name().unwrap_or_default().replace("%22", "\"").replace(r"\\", r"\")
                    }));
                }
            }
        }
    }

    pub(in crate::e2b::server) async fn chunk(&mut self) -> Result<Option<Bytes>, Problem> {
        let Some(part) = &mut self.part else { return Ok(None) };
        let chunk = part.chunk().await.map_err(not_a_form)?;
        self.held.store(0, Ordering::Relaxed);
        Ok(chunk)
    }
}

fn not_gzip(error: io::Error) -> Problem {
    Kind::Invalid.because(format!("the body is not whole gzip: {error}"))
}

fn not_a_form(error: multer::Error) -> Problem {
    let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
    Kind::Invalid.because(format!("the form cannot be read: {cause}"))
}

/// These expand to at most 4 MiB.
const MAX_DEFLATED_BYTES: usize = 4 << 10;
const MAX_HELD_BYTES: usize = 1 << 20;
/// In one request.
const MAX_FILES: usize = 10_000;
