// Work that takes time and may fail, with its progress and its error beside the control that started it.

import { button, byId, fill, html } from "./dom.js";

let running = 0;

export class Activity {
  #controller = new AbortController();
  #key;

  constructor(statusId, progress = "") {
    this.status = byId(statusId);
    this.progress = progress;
  }

  /** Runs `action(signal)` in place of any earlier one, whose signal is aborted so that its reply is never shown. */
  async run(action) {
    this.cancel();
    const { signal } = (this.#controller = new AbortController());
    fill(this.status, this.progress && html("p", { class: "progress" }, this.progress));
    document.body.ariaBusy = ++running > 0;
    try {
      await action(signal);
      if (!signal.aborted) fill(this.status);
    } catch (error) {
      if (!signal.aborted) this.#fail(error);
    } finally {
      document.body.ariaBusy = --running > 0;
    }
  }

  /** Runs the action unless it has run, or is running, for an equal key. One that failed is run again. */
  ensure(key, action) {
    if (this.#key === JSON.stringify(key)) return;
    this.run(async (signal) => {
      this.#key = JSON.stringify(key);
      await action(signal);
    });
  }

  cancel() {
    this.#controller.abort();
    this.#key = undefined;
    fill(this.status);
  }

  #fail(error) {
    this.#key = undefined;
    const dismiss = button("×", () => fill(this.status), { "aria-label": "Dismiss" });
    fill(this.status, html("p", { class: "problem", role: "alert" }, html("span", {}, error.message), dismiss));
  }
}

/** Loads what the page shows. The key's field and the connection's banner speak for it, and it is tried again after either. */
export class Loader extends Activity {
  run(action) {
    return super.run((signal) =>
      action(signal).catch((error) => {
        if (!signal.aborted && ["unreachable", "unauthorized"].includes(error.code)) this.cancel();
        throw error;
      }),
    );
  }
}
