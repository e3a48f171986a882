// Zooming and panning a drawing within a frame that scrolls.

const MARGIN = 20;
const MOST_CLICK_PIXELS = 6;
const [LEAST_ZOOM, READABLE_ZOOM, MOST_ZOOM] = [0.002, 0.6, 3];

export class Viewport {
  zoom = 1;
  size = { width: 1, height: 1 };

  constructor(frame, drawing) {
    Object.assign(this, { frame, drawing });
    let dragged = 0;
    frame.addEventListener("pointerdown", () => (dragged = 0));
    drawing.addEventListener("pointermove", ({ buttons, pointerType, movementX, movementY }) => {
      if (buttons !== 1 || pointerType !== "mouse") return;
      frame.scrollBy(-movementX, -movementY);
      dragged += Math.hypot(movementX, movementY);
    });
    // What is dragged stays under the pointer, so the browser takes the drag's end for a click.
    frame.addEventListener("click", (event) => dragged > MOST_CLICK_PIXELS && event.stopPropagation(), true);
    frame.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.magnify(Math.exp(-Math.max(-30, Math.min(event.deltaY, 30)) / 150));
    });
  }

  /** Takes the drawing's size from what is in it now. */
  measure() {
    const { x, y, width, height } = this.drawing.getBBox();
    this.size = { width: width + 2 * MARGIN, height: height + 2 * MARGIN };
    this.drawing.setAttribute("viewBox", `${x - MARGIN} ${y - MARGIN} ${this.size.width} ${this.size.height}`);
    this.magnify(1);
  }

  /** Zooms about the frame's centre. */
  magnify(factor) {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.frame;
    const before = this.zoom;
    this.zoom = Math.min(Math.max(before * factor, LEAST_ZOOM), MOST_ZOOM);
    for (const side of ["width", "height"]) this.drawing.setAttribute(side, Math.floor(this.size[side] * this.zoom));
    const centred = (offset, length) => ((offset + length / 2) * this.zoom) / before - length / 2;
    this.frame.scrollTo(centred(scrollLeft, clientWidth), centred(scrollTop, clientHeight));
  }

  get #widthZoom() {
    return Math.min(this.frame.clientWidth / this.size.width, 1);
  }

  get #wholeZoom() {
    return Math.min(this.frame.clientHeight / this.size.height, this.#widthZoom);
  }

  fitWhole() {
    this.magnify(this.#wholeZoom / this.zoom);
  }

  /** Fits all of the drawing if it can then be read, and otherwise its width, from the top. */
  fitReadably() {
    this.magnify((this.#wholeZoom >= READABLE_ZOOM ? this.#wholeZoom : this.#widthZoom) / this.zoom);
    this.frame.scrollTo(0, 0);
  }

  bringIntoView(element) {
    if (this.zoom < READABLE_ZOOM) this.magnify(1 / this.zoom);
    const [box, view] = [element, this.frame].map((part) => part.getBoundingClientRect());
    if (box.top >= view.top && box.bottom <= view.bottom && box.left >= view.left && box.right <= view.right) return;
    this.frame.scrollBy(
      (box.left + box.right - view.left - view.right) / 2,
      (box.top + box.bottom - view.top - view.bottom) / 2,
    );
  }
}
