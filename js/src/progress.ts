/** Says when an open run is to be shown: once it is 2 s old, then on a change, at most every 2 s. */

import { startBackgroundTimer, type Timer } from './host.js';

export const PROGRESS_INTERVAL_MS = 2000;

export class Progress {
  #hasChanged = true;
  #timer: Timer | undefined;

  constructor(private readonly show: () => void) {
    this.#checkIn(PROGRESS_INTERVAL_MS);
  }

  noteChange(): void {
    this.#hasChanged = true;
    // On a timer, since events come in bursts: one span ends and the next starts.
    if (this.#timer === undefined) this.#checkIn(0);
  }

  stop(): void {
    clearTimeout(this.#timer);
  }

  #checkIn(ms: number): void {
    this.#timer = startBackgroundTimer(ms, () => {
      this.#timer = undefined;
      if (!this.#hasChanged) return;
      this.#hasChanged = false;
      this.#checkIn(PROGRESS_INTERVAL_MS);
      this.show();
    });
  }
}
