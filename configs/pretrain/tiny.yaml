# tiny
