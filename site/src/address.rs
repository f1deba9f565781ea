//! Keeps the browser's address in step with the [`Spot`], the page's selection and zoom, so that
//! Back returns to the last view.

use std::time::Duration;

use leptos::prelude::*;

use crate::{browser, spot::Spot};

/// The address is written this long after a drag pauses. Browsers limit how often a page may change
/// it, and a drag would pass that limit.
const DELAY: Duration = Duration::from_millis(150);
/// Drags that follow each other this closely are one gesture, and make one entry in the history.
const GESTURE_MILLIS: f64 = 700.0;

/// Splits a spot into the part that dragging and typing change, and the part that clicks change.
fn split(spot: &Spot) -> [Spot; 2] {
    let clicked = Spot { range: None, batch: None, search: String::new(), ..spot.clone() };
    let Spot { range, batch, search, .. } = spot.clone();
    [Spot { range, batch, search, ..Spot::default() }, clicked]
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
                let is_new_entry =
                    is_click || (is_drag && time - last_drag.get_value() > GESTURE_MILLIS);
                last_drag.set_value(if is_drag { time } else { f64::MIN });
                browser::set_fragment(&now.to_fragment(), is_new_entry);
            }
        };
        set_timeout_with_handle(write, if is_click { Duration::ZERO } else { DELAY }).ok()
    });
}
