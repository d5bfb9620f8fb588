//! The programs fed through `BPF_PROG_TEST_RUN`, which sends nothing, for the tests and `fuzz/`.

use aya::programs::{ProgramError, SchedClassifier, TestRun, TestRunOptions};

use crate::datapath::Datapath;
use crate::error::Step;
use crate::{Error, Event, SandboxId, Settings, layout};

/// The interface that a frame entered by, if the host made it.
pub const HOST: u32 = 0;
/// The same for the gateway. A test run is on the loopback device, so that plays the gateway veth.
pub const GATEWAY_VETH: u32 = 1;
/// The sandbox's own interface.
pub const LINK: u32 = 7;
/// Any other.
pub const NEIGHBOUR: u32 = 8;

/// What became of a frame, and how it looked by then.
#[derive(Debug, PartialEq)]
pub enum Fate {
    /// It goes nowhere.
    Dropped,
    /// To the gateway, or to the sandbox.
    Redirected(Vec<u8>),
    /// On its way, as if we were not there.
    Continued(Vec<u8>),
}

/// The loaded programs, with one sandbox and no interface.
pub struct Programs(Datapath);

impl Programs {
    /// The sandbox.
    pub const ID: SandboxId = SandboxId(0x12_3456);

    /// Needs root.
    pub fn load() -> Result<Self, Error> {
        Datapath::load(1).map(Self)
    }

    /// Makes the sandbox one with no past. `mac` is that of its host-side interface.
    pub fn reset(&mut self, settings: &Settings, mac: [u8; 6]) -> Result<(), Error> {
        let (Datapath { sandboxes, states, flows, .. }, id) = (&mut self.0, Self::ID.0);
        for key in Vec::from_iter(flows.keys()) {
            key.and_then(|key| flows.remove(&key)).step("forget a flow")?;
        }
        let mut entry = layout::SandboxEntry {
            id,
            ifindex: LINK,
            gateway_veth: GATEWAY_VETH,
            mac,
            ..Default::default()
        };
        settings.encode(&mut entry);
        sandboxes.insert(entry).step("configure the sandbox")?;
        states.insert(id, layout::SandboxCounters::NEW, 0).step("clear the sandbox's state")
    }

    /// Runs a program on a frame that entered by `origin`, and takes what it reported.
    pub fn run(
        &mut self,
        program: &'static str,
        origin: u32,
        frame: &[u8],
    ) -> Result<(Fate, Vec<Event>), Error> {
        let program = crate::object::program(&mut self.0.programs, program)?;
        let fate = run(program, Self::ID, origin, frame).step("run a program")?;
        let mut events = Vec::new();
        self.0.events(&mut |_, event| events.push(event));
        Ok((fate, events))
    }
}

pub(crate) fn run(
    program: &mut SchedClassifier,
    id: SandboxId,
    origin: u32,
    frame: &[u8],
) -> Result<Fate, ProgramError> {
    // `struct __sk_buff`, as far as `cb[0]`.
    let mut context = [0; 52];
    context[36..40].copy_from_slice(&origin.to_ne_bytes());
    context[48..].copy_from_slice(&id.0.to_ne_bytes());
    let mut out = vec![0; 2048];
    let result = program.test_run(TestRunOptions {
        data_in: Some(frame),
        data_out: Some(&mut out),
        ctx_in: Some(&context),
        ..TestRunOptions::new()
    })?;
    out.truncate(result.data_size_out as usize);
    Ok(match result.return_value.cast_signed() {
        -1 => Fate::Continued(out),
        2 => Fate::Dropped,
        7 => Fate::Redirected(out),
        other => panic!("the program returned {other}"),
    })
}
