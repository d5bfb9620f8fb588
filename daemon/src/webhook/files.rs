//! Reading the files that the webhook's config names.

use std::io;
use std::path::Path;

use outgate_common::file;

/// Reads and parses a file, and names it in any error.
pub(super) fn read<T>(
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, String>,
) -> io::Result<T> {
    let bytes = file::open_regular(path).and_then(|opened| file::read_all(opened, MAX_FILE_BYTES));
    let parsed = bytes.map_err(|error| error.to_string()).and_then(|bytes| parse(&bytes));
    parsed.map_err(|why| io::Error::other(format!("{}: {why}", path.display())))
}

/// Many times a system's whole bundle of certificates.
const MAX_FILE_BYTES: usize = 4 << 20;
