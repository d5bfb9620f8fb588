//! The file in which a sandbox's pins and usage outlive the worker.
//!
//! The supervisor makes it and never reads it. Format version 1, little-endian, mostly holes:
//!
//! | Offset | Content |
//! |---|---|
//! | 0 | the version, bytes out and bytes in, as three `u64` |
//! | 512 | 4,096 pins of 512 bytes, each at its serial number modulo 4,096: the serial number as a `u64`, the address as 16 bytes (IPv4 mapped), the name's length as a byte, the name |
//! | 2,097,664 | a `u64` for each name counted under a wildcard: the start of its SHA-256 |

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use outgate_policy::Hostname;

use super::pins::MAX_PINS;

pub(super) struct StateFile {
    file: File,
    /// Another worker writes the pins and the names.
    is_retired: AtomicBool,
}

/// What a state file holds.
#[derive(Debug, Default, PartialEq)]
pub(super) struct SavedUsage {
    pub(super) spent: [u64; 2],
    /// These are in the order of their serial numbers.
    pub(super) pins: Vec<(u64, Hostname, IpAddr)>,
    pub(super) names: HashSet<u64>,
}

impl StateFile {
    pub(super) fn open(file: File) -> io::Result<(Self, SavedUsage)> {
        let state_file = Self { file, is_retired: AtomicBool::new(false) };
        let [version, out, into] = state_file.words(0, 3)?.try_into().unwrap_or_default();
        if version > VERSION {
            return Err(io::Error::other(format!("its version {version} needs a newer Outgate")));
        }

        let mut pins = Vec::new();
        // Slots fill in order from the second, so the first empty one after it is the last.
        for slot in (1..MAX_PINS).chain([0]) {
            let bytes = state_file.read(PINS + slot * PIN_BYTES, PIN_BYTES)?;
            let Some(pin) = parse_pin(&bytes) else { break };
            pins.push(pin);
        }
        pins.sort_unstable_by_key(|&(serial, ..)| serial);
        let names = state_file.file.metadata()?.len().saturating_sub(NAMES) / 8;
        let names = state_file.words(NAMES, names)?.into_iter().collect();
        Ok((state_file, SavedUsage { spent: [out, into], pins, names }))
    }

    pub(super) fn write_spent(&self, [out, into]: [u64; 2]) {
        self.write(0, [VERSION, out, into].map(u64::to_le_bytes).as_flattened());
    }

    pub(super) fn write_pin(&self, serial: u64, name: &Hostname, address: IpAddr) {
        let address = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        let name = name.as_str().as_bytes();
        let length = [u8::try_from(name.len()).unwrap_or(0)];
        let pin = [&serial.to_le_bytes()[..], &address.octets(), &length, name].concat();
        self.add(PINS + serial % MAX_PINS * PIN_BYTES, &pin);
    }

    pub(super) fn write_name(&self, index: usize, digest: u64) {
        self.add(NAMES + 8 * index as u64, &digest.to_le_bytes());
    }

    pub(super) fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    fn add(&self, offset: u64, bytes: &[u8]) {
        if !self.is_retired.load(Ordering::Relaxed) {
            self.write(offset, bytes);
        }
    }

    /// Ignores a failure, which does no harm while this worker lives. Its cause, a full disk, also
    /// stops the journal, and with it all new traffic.
    fn write(&self, offset: u64, bytes: &[u8]) {
        let _ = self.file.write_all_at(bytes, offset);
    }

    /// Reads as much of the range as the file has.
    fn read(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(size).map_err(io::Error::other)?];
        let read = self.file.read_at(&mut bytes, offset)?;
        bytes.truncate(read);
        Ok(bytes)
    }

    fn words(&self, offset: u64, count: u64) -> io::Result<Vec<u64>> {
        Ok(self
            .read(offset, 8 * count)?
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes)
            .collect())
    }
}

fn parse_pin(bytes: &[u8]) -> Option<(u64, Hostname, IpAddr)> {
    let (serial, rest) = bytes.split_first_chunk()?;
    let (address, rest) = rest.split_first_chunk::<16>()?;
    let (&length, rest) = rest.split_first()?;
    let name = Hostname::from_wire(rest.get(..length.into())?).ok()?;
    Some((u64::from_le_bytes(*serial), name, Ipv6Addr::from(*address).to_canonical()))
}

const VERSION: u64 = 1;
const PINS: u64 = 512;
/// This divides the page size, so that a crash cannot tear a pin.
const PIN_BYTES: u64 = 512;
const NAMES: u64 = PINS + MAX_PINS * PIN_BYTES;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let file = tempfile::tempfile().unwrap();
        for line in
            include_str!("../../fixtures/state-file-v1.txt").lines().filter(|l| !l.starts_with('#'))
        {
            let mut words = line.split_whitespace();
            let offset = words.next().unwrap().parse().unwrap();
            let bytes: Vec<_> = words.map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
            file.write_all_at(&bytes, offset).unwrap();
        }
        let pins = vec![
            (1, "a.test".parse().unwrap(), "203.0.113.10".parse().unwrap()),
            (2, "b.test".parse().unwrap(), "2001:db8::1".parse().unwrap()),
        ];
        let expected = SavedUsage { spent: [256, 513], pins, names: [7].into() };
        assert_eq!(StateFile::open(file).unwrap().1, expected);
    }

    #[test]
    fn the_latest_pins_come_back_in_order() {
        let file = tempfile::tempfile().unwrap();
        let (state_file, saved) = StateFile::open(file.try_clone().unwrap()).unwrap();
        assert_eq!(saved, SavedUsage::default());
        let (name, address) = ("a.test".parse().unwrap(), "203.0.113.10".parse().unwrap());
        (1..=5000).for_each(|serial| state_file.write_pin(serial, &name, address));
        state_file.write_spent([3, 4]);
        state_file.write_name(0, 9);

        let (_, saved) = StateFile::open(file).unwrap();
        assert!(saved.pins.iter().map(|pin| pin.0).eq(905..=5000));
        assert_eq!((saved.spent, saved.names), ([3, 4], [9].into()));
    }

    #[test]
    fn a_newer_version_is_refused() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at([2u64, 0, 0].map(u64::to_le_bytes).as_flattened(), 0).unwrap();
        assert!(StateFile::open(file).err().unwrap().to_string().contains("newer Outgate"));
    }
}
