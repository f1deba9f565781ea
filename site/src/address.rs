//! Keeps the address in step with the spot, so that Back returns to the last place.

use std::time::Duration;

use leptos::prelude::*;

use crate::{browser, spot::Spot};

/// Browsers limit how often a page may change its address, and dragging would pass that limit.
const DELAY: Duration = Duration::from_millis(150);
/// Changes of one kind that follow each other this closely are one gesture, and one place.
const GESTURE_MILLIS: f64 = 700.0;

/// What is changed by dragging, and what by a click.
fn split(spot: &Spot) -> [Spot; 2] {
    let clicked = Spot { range: None, batch: None, ..spot.clone() };
    [Spot { range: spot.range.clone(), batch: spot.batch, ..Spot::default() }, clicked]
}

pub fn follow(spot: RwSignal<Spot>) {
    let last_drag = StoredValue::new(f64::MIN);
    Effect::new(move |timer: Option<Option<TimeoutHandle>>| {
        let (now, old) = (spot.get(), browser::fragment());
        timer.flatten().iter().for_each(TimeoutHandle::clear);
        let ([dragged, clicked], [was_dragged, was_clicked]) =
            (split(&now), split(&Spot::parse(&old)));
        let is_click = clicked != was_clicked;
        let write = move || {
            // The user may have entered another address meanwhile.
            if old != now.to_fragment() && old == browser::fragment() {
                let (time, is_drag) = (js_sys::Date::now(), !is_click && dragged != was_dragged);
                let is_new_place =
                    is_click || (is_drag && time - last_drag.get_value() > GESTURE_MILLIS);
                last_drag.set_value(if is_drag { time } else { f64::MIN });
                browser::set_fragment(&now.to_fragment(), is_new_place);
            }
        };
        set_timeout_with_handle(write, if is_click { Duration::ZERO } else { DELAY }).ok()
    });
}
