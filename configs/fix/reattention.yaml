name: reattention
