//! A tap with a namespace for its guest, in place of a virtual machine.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tun::{Configuration, Device, Layer};

use crate::error::{Result, Step};
use crate::namespace::Namespace;

/// Copies frames between two taps, as a hypervisor would. Dropping it removes both.
#[must_use = "the taps vanish with the cable"]
pub struct Cable {
    cut: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Namespace {
    /// Adds the tap `name`, whose frames come out of `guest_name` in `guest`. Both are up.
    pub fn tap(&self, name: &str, guest: &Namespace, guest_name: &str) -> Result<Cable> {
        let (near, far) = (self.open_tap(name)?, guest.open_tap(guest_name)?);
        let cut = Arc::new(AtomicBool::new(false));
        let threads = [(near.clone(), far.clone()), (far, near)].map(|(from, to)| {
            let cut = cut.clone();
            thread::spawn(move || copy_frames(&from, &to, &cut))
        });
        Ok(Cable { cut, threads: threads.into() })
    }

    fn open_tap(&self, name: &str) -> Result<Arc<Device>> {
        let mut config = Configuration::default();
        config.tun_name(name).layer(Layer::L2).up();
        self.enter(|| tun::create(&config))?.map(Arc::new).step(format!("add the tap {name}"))
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.cut.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn copy_frames(from: &Device, to: &Device, cut: &AtomicBool) {
    let mut frame = vec![0; 1 << 16];
    while !cut.load(Ordering::Relaxed) {
        match from.recv_timeout(&mut frame, CUT_NOTICED_WITHIN) {
            // A link that is down loses the frame, as a real one would.
            Ok(length) => drop(to.send(&frame[..length])),
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Interrupted) => {}
            Err(_) => return,
        }
    }
}

const CUT_NOTICED_WITHIN: Duration = Duration::from_millis(20);
