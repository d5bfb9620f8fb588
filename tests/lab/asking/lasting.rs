//! Questions through a take-over, a restart and a new worker.

use rustix::process::Signal;

use super::*;

#[test]
fn a_held_connection_outlasts_a_take_over() -> Result<()> {
    let mut rig = Rig::new(&format!("{ASK}\nallow: []"))?;
    let (_good, _other) = (echo(&rig.lab, GOOD)?, echo(&rig.lab, OTHER)?);
    let (held, before) = (rig.knock(GOOD)?, question(&rig.lab)?);
    take_over(&rig.lab, &mut rig.daemon)?;
    let later = rig.knock(GOOD)?;
    assert_eq!(question(&rig.lab)?, before);
    rig.answer("approve")?;
    assert_released(&held)?;
    assert_released(&later)?;

    let new = rig.knock(OTHER)?;
    rig.answer("approve")?;
    assert_released(&new)
}

#[test]
fn questions_and_rejections_outlast_a_crash() -> Result<()> {
    let mut rig = Rig::new(ASK)?;
    let (good, other) = (echo(&rig.lab, GOOD)?, echo(&rig.lab, OTHER)?);
    let _refused = rig.knock(OTHER)?;
    rig.answer("reject")?;
    let (stand_in, _held, before) =
        (rig.guest.resolve(GOOD)?, rig.knock(GOOD)?, question(&rig.lab)?);
    rig.daemon.process().signal(Signal::KILL)?;
    rig.daemon.wait()?;
    rig.daemon = rig.lab.daemon(&[])?;
    wait_until("the daemon be ready", || is_ready(&rig.daemon))?;

    rig.assert_turned_away(OTHER)?;
    assert_eq!(question(&rig.lab)?, before);
    rig.assert_silence(&good);
    rig.answer("approve")?;
    // The address that the sandbox was given before still means the name.
    open_at(&rig.guest, stand_in)?;
    assert_eq!(other.visits().len(), 0);
    Ok(())
}
